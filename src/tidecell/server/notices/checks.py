"""What is refused when a channel is declared, or a job names one."""

from tidecell.server.notices.sending import ChannelError, service_of
from tidecell.specs import Configuration, InputError, Job
from tidecell.specs.errors import quote


def check_channels(before: Configuration, after: Configuration) -> None:
    for name, channel in after.channels.items():
        if channel != before.channels.get(name):
            try:
                service_of(channel)
            except ChannelError as error:
                raise InputError(f"Channel {name}: {error}", (channel.kind, name)) from None


def check_notify(job: Job, configuration: Configuration) -> None:
    """Another tenant's channel is as if it were not there."""
    for name in job.notify:
        known = [n for n, each in configuration.channels.items() if each.is_open_to(job.tenant)]
        if name not in known:
            hint = f"it has {', '.join(sorted(known))}" if known else "an admin declares those"
            message = f"{job.name}: tenant {job.tenant} has no channel {quote(name)}; {hint}"
            raise InputError(message, (job.kind, job.name))
