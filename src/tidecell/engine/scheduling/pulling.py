"""Getting images to nodes before work takes its GPUs there, and off them once they are unused.

This is for the back ends that run images by Podman. On Kubernetes the kubelet does it.
"""

from dataclasses import replace
from math import inf

from tidecell.engine.lifecycle import stopping
from tidecell.engine.lifecycle.context import Context
from tidecell.engine.state.cluster import Cluster
from tidecell.engine.state.requests import shape_of
from tidecell.engine.state.services import Fleet
from tidecell.engine.state.workloads import Workload
from tidecell.messages.actions import Pull, RemoveImage
from tidecell.messages.images import ImageCopies, Images, PendingPull, PullFailure
from tidecell.messages.inputs import CANNOT_START, Pulled
from tidecell.messages.mentions import mention
from tidecell.messages.reasons import Reason
from tidecell.messages.services import Revision
from tidecell.messages.states import Outcome

_TRY_AGAIN_AFTER = 60.0
_REVIEW_EVERY = 3600.0


def pull_for(ctx: Context, workload: Workload) -> bool:
    """Whether a node of its new replicas lacks their image. Such nodes are told to pull it."""
    images, job, since = ctx.cluster.caches.images, workload.record.job, workload.images_since
    new = (each for each in workload.replicas if each.launched_at is None)
    is_cold = False
    for node, image in dict.fromkeys((r.node.name, job.image_of(r.role.name)) for r in new):
        pinned = images.pin_of(image, since)
        if not images.has(node, pinned):
            is_cold = True
            if _ask(ctx, PendingPull(node, image, pinned, max(ctx.now, since), job.tenant)):
                reason = Reason("fetching", f"pulling {image} to {node}", {"node": node})
                ctx.outbox.tell(workload, "fetching", reason)
    return is_cold


def pull_ahead(ctx: Context, fleet: Fleet, revision: Revision) -> None:
    """To every node that a service could grow onto, since which will be free is not known yet."""
    job, images = revision.service.replica(), ctx.cluster.caches.images
    shape = shape_of(job, online=True)
    for image in shape.images:
        pinned, asked_at = images.pin_of(image, revision.created_at), ctx.now
        for node in ctx.cluster.nodes.values():
            is_able = node.pool is fleet.queue.pool and node.matches(shape.selector)
            is_able = is_able and (not shape.gpu or bool(node.model.gpus))
            is_able = is_able and not (shape.uses_gpus and node.name in images.no_gpus)
            if is_able and not (images.has(node.name, pinned) or node.condition.cordoned):
                _ask(ctx, PendingPull(node.name, image, pinned, asked_at, job.tenant))


def pending_pulls(cluster: Cluster) -> list[Pull]:
    images = cluster.caches.images
    return [_action_for(images, each) for each in images.pulls]


def pulled(ctx: Context, result: Pulled) -> None:
    images, key = ctx.cluster.caches.images, (result.node, result.reference)
    pull = next((each for each in images.pulls if _key_of(each) == key), None)
    if not pull:
        return
    images.pulls = tuple(each for each in images.pulls if each is not pull)
    if result.fault:
        _failed(ctx, pull, result)
    else:
        _succeeded(ctx, pull, result)
    images.set_timer()
    ctx.outbox.store_conditions()
    for pool in ctx.cluster.pools.values():
        ctx.dirty.wake_pool(pool)


def tend(ctx: Context) -> None:
    """Let failed nodes try again, and remove what is unused. Call it at `Images.wake_at`."""
    images = ctx.cluster.caches.images
    for nodes in images.failures.values():
        for name, failure in nodes.items():
            if failure.until is not None and failure.until <= ctx.now:
                nodes[name] = replace(failure, until=None)
                if node := ctx.cluster.nodes.get(name):
                    ctx.dirty.wake_pool(node.pool)
    if images.review_at is not None and images.review_at <= ctx.now:
        _remove_unused(ctx)
        images.review_at = _next_review(ctx) if images.copies or images.failures else None
    images.set_timer()
    ctx.outbox.store_conditions()


def _key_of(pull: PendingPull) -> tuple[str, str]:
    return pull.node, pull.pinned or pull.image


def _action_for(images: Images, pull: PendingPull) -> Pull:
    copies = images.copies.get(pull.pinned)
    return Pull(pull.node, pull.image, pull.pinned, copies.image_id if copies else "")


def _ask(ctx: Context, pull: PendingPull) -> bool:
    """Returns False if the node is already at it, or at what may turn out to be the same image."""
    images = ctx.cluster.caches.images
    own = [each for each in images.pulls if each.node == pull.node]
    if any(each.image == pull.image or _key_of(each) == _key_of(pull) for each in own):
        return False
    images.pulls += (pull,)
    ctx.outbox.actions.append(_action_for(images, pull))
    ctx.outbox.store_conditions()
    return True


def _succeeded(ctx: Context, pull: PendingPull, result: Pulled) -> None:
    images = ctx.cluster.caches.images
    copies = images.copies.get(result.pinned) or ImageCopies(result.image_id, result.size)
    if pull.node not in copies.nodes:
        copies = replace(copies, nodes=(*copies.nodes, pull.node))
        name = mention(result.pinned, pull.tenant, "an image")
        ctx.outbox.notice(Reason("pulled", f"{pull.node} has pulled {name}", {"node": pull.node}))
    images.copies[result.pinned] = replace(copies, unused_since=None)
    if not pull.pinned:
        images.note_answer(pull.image, pull.asked_at, result.pinned)
    images.failures.get(pull.image, {}).pop(pull.node, None)
    _review_soon(ctx)


def _failed(ctx: Context, pull: PendingPull, result: Pulled) -> None:
    """A name that no node has ever pulled is taken to be wrong, so the jobs that wait for it fail.

    Any other failure may pass. Work then keeps off that node for a while, and has it try again.
    """
    images = ctx.cluster.caches.images
    message = f"{pull.node} cannot pull {pull.image}: {result.fault}"
    waiting = [
        each
        for each in ctx.cluster.workloads.values()
        if pull.image in each.shape.images and (pull.pinned or each.images_since <= pull.asked_at)
    ]
    is_known = pull.image in images.answers or any(p.image == pull.image for p in images.pulls)
    if not (is_known or result.is_nodes_fault):
        # One that is not in line may wait for the very job that builds its image.
        jobs = [each for each in waiting if each.line and not each.fleet]
        for each in jobs:
            each.record.exit_code = CANNOT_START
            stopping.end(ctx, each, Outcome.FAILED, Reason("pull_failed", message))
        if jobs and not any(each.fleet for each in waiting):
            images.failures.pop(pull.image, None)
            return
    failures = images.failures.setdefault(pull.image, {})
    if pull.node not in failures:
        told = mention(message, pull.tenant, f"{pull.node} cannot pull an image")
        ctx.outbox.notice(Reason("pull_failed", told, {"node": pull.node}), alert=True)
    failures[pull.node] = PullFailure(result.fault, ctx.now + _TRY_AGAIN_AFTER)
    _review_soon(ctx)


def _review_soon(ctx: Context) -> None:
    images = ctx.cluster.caches.images
    images.review_at = min(images.review_at or inf, _next_review(ctx))


def _next_review(ctx: Context) -> float:
    return ctx.now + min(_REVIEW_EVERY, ctx.cluster.settings.keep_images)


def _remove_unused(ctx: Context) -> None:
    """An image is in use while an unfinished job, or a revision of a service, is pinned to it."""
    cluster, images = ctx.cluster, ctx.cluster.caches.images
    wanted = {
        (image, each.images_since)
        for each in cluster.workloads.values()
        for image in each.shape.images
    }
    revisions = (each for fleet in cluster.fleets.values() for each in fleet.record.revisions)
    wanted |= {(each.service.image, each.created_at) for each in revisions if each.service.image}
    # Work that is not pinned yet will most likely get what its name last stood for.
    used = {
        images.pin_of(image, since) or images.answers[image][-1][1]
        for image, since in wanted
        if image in images.answers
    }
    for pinned, copies in list(images.copies.items()):
        since = copies.unused_since
        if pinned in used or since is None:
            unused_since = None if pinned in used else ctx.now
            images.copies[pinned] = replace(copies, unused_since=unused_since)
        elif ctx.now >= since + cluster.settings.keep_images:
            del images.copies[pinned]
            ctx.outbox.actions += [RemoveImage(node, pinned) for node in copies.nodes]
    kept = {
        image: tuple(each for each in answers if each[1] in images.copies)
        for image, answers in images.answers.items()
    }
    images.answers = {image: answers for image, answers in kept.items() if answers}
    names = {image for image, _ in wanted}
    images.failures = {i: nodes for i, nodes in images.failures.items() if nodes and i in names}
