"""The message that tells a channel of some decisions."""

from datetime import UTC, datetime

from tidecell.messages.access import User, UserRole
from tidecell.messages.notices import Topic, occasions_of
from tidecell.messages.states import Outcome
from tidecell.server.api.redaction import shown_to
from tidecell.server.api.views import decision_view
from tidecell.server.notices.sending import Message


def message_of(topics: list[Topic]) -> Message:
    sentences = list(map(_sentence, topics))
    others = sum(1 + each.others for each in topics) - 1
    title = sentences[0].partition(": ")[0] + f", and {others:,} more" * bool(others)
    lines = (
        f"{datetime.fromtimestamp(topic.first.time, UTC):%Y-%m-%d %H:%M:%S} UTC: {sentence}."
        + f" {topic.others:,} more like it followed." * bool(topic.others)
        for topic, sentence in zip(topics, sentences, strict=True)
    )
    body = "\n".join(lines)
    occasions = {occasion for each in topics for occasion in occasions_of(each.first)}
    if occasions & {"failure", "eviction"}:
        return Message(title, body, "failure" if "failure" in occasions else "warning")
    is_success = all(each.first.outcome is Outcome.SUCCEEDED for each in topics)
    return Message(title, body, "success" if is_success else "info")


def _sentence(topic: Topic) -> str:
    """As the job's own tenant may read it, so that an eviction names no other tenant's work."""
    reader = User("", UserRole.VIEWER, topic.first.tenant)
    return shown_to(reader, decision_view(topic.last, topic.first)).message
