"""The document that tunes the scheduler as a whole."""

from typing import Annotated, Literal

from pydantic import Field

from tidecell.specs.base import Spec
from tidecell.specs.fields import Count, Fraction, Rate, Seconds, Size


class Settings(Spec):
    """The switches and times that apply to the whole cluster."""

    kind: Literal["Settings"] = "Settings"
    name: Literal["default"] = "default"
    lending: bool = True
    max_loan_grace: Seconds = 120.0
    exit_timeout: Seconds = 60.0
    min_run_time: Seconds = 600.0
    assume_resumable: bool = False
    resize_cooldown: Seconds = 300.0
    promote_after: Seconds = 4 * 3600.0
    usage_half_life: Annotated[Seconds, Field(gt=0)] = 86400.0
    eviction_credit: Seconds = 600.0
    deadline_credit: Seconds = 6 * 3600.0
    max_launch_failures: Annotated[Count, Field(ge=1)] = 3
    max_job_failures: Count = 3
    max_unhealthy_share: Fraction = 0.1
    max_queued: Count = 200_000
    sample_every: Annotated[Seconds, Field(ge=0.1, le=30)] = 5.0
    harvest_margin: Fraction = 0.2
    heavy_traffic: Annotated[Rate, Field(gt=0)] = 200_000_000
    keep_off: Seconds = 600.0
    max_outside_gpu_share: Fraction = 0.2
    node_timeout: Seconds = 60.0
    gang_timeout: Seconds = 60.0
    share_account: bool = False
    eviction_loss: Seconds = 600.0
    log_limit: Annotated[Size, Field(ge=2**20)] = 100 * 2**20
    keep_images: Annotated[Seconds, Field(ge=1)] = 3 * 86400.0
    history: Annotated[Seconds, Field(gt=0)] = 90 * 86400.0
