"""Data parallelism over every accelerator of every host."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from csi2q_jax.errors import InputError
from csi2q_jax.utils.system_errors import format_error

_MESSAGE_BYTES = 2048


class ClusterError(InputError):
    """An error that all hosts know of already, so that it is not propagated."""


def join_cluster(cluster: str) -> None:
    """Connects this process to the other hosts.

    Args:
        cluster: "HOST:PORT,RANK,COUNT", or empty where JAX detects the cluster.

    Raises:
        InputError: `cluster` is malformed, or is empty and no cluster is detected.
    """
    # JAX's preemption service would take over SIGTERM, and keep the process running.
    jax.config.update("jax_enable_preemption_service", False)
    if not cluster:
        try:
            jax.distributed.initialize()
        except ValueError:
            raise InputError("No cluster was found. Give HOST:PORT,RANK,COUNT.") from None
        return
    match = re.fullmatch(r"(.+:\d+),(\d+),(\d+)", cluster)
    if not match or int(match[2]) >= int(match[3]):
        raise InputError(f"{cluster}: give HOST:PORT,RANK,COUNT, with ranks counted from 0.")
    address, rank, host_count = match[1], int(match[2]), int(match[3])
    # The coordinator would otherwise listen on every interface.
    jax.distributed.initialize(address, host_count, rank, coordinator_bind_address=address)


def is_primary_host() -> bool:
    """Returns whether this is the one host that writes files."""
    return jax.process_index() == 0


def gather_text(text: str = "") -> list[str]:
    """Exchanges a short text between all hosts, and waits for them.

    Args:
        text: This host's text, of at most 2,000 bytes.

    Returns:
        Each host's text, by rank.

    Raises:
        ClusterError: Another host failed inside `propagate_errors`.
    """
    if jax.process_count() == 1:
        return [text]
    messages = _gather_messages(text, is_error=False)
    for rank, (is_error, message) in enumerate(messages):
        if is_error:
            raise ClusterError(f"Host {rank} failed: {message}")
    return [message for _, message in messages]


def is_true_on_all_hosts(condition: bool) -> bool:
    """Returns, on every host, whether `condition` is true on all of them. See `gather_text`."""
    return all(gather_text("true" if condition else ""))


@contextlib.contextmanager
def propagate_errors() -> Iterator[None]:
    """Stops every host if the block raises an error on one. Blocks must not be nested.

    A failed host answers the next `gather_text` of the others with its error. The block must
    therefore call `gather_text` before every computation that spans hosts.

    Raises:
        ClusterError: The block failed on another host.
    """
    try:
        yield
    except ClusterError:
        raise
    except Exception as error:
        if jax.process_count() > 1:
            # The exchange fails if a host has died, and the original error says more.
            with contextlib.suppress(RuntimeError, ValueError):
                _gather_messages(format_error(error) or repr(error), is_error=True)
        raise
    gather_text()


def replicate(tree: Any) -> Any:
    """Copies a tree of host arrays, which must be equal on all hosts, to every accelerator."""
    sharding = _get_sharding(PartitionSpec())

    def replicate_array(leaf: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

    return jax.tree.map(lambda leaf: replicate_array(np.asarray(leaf)), tree)


def shard_batch(tree: Any) -> Any:
    """Splits the first axis of traced arrays over the accelerators, even if it does not divide."""
    return jax.lax.with_sharding_constraint(tree, _get_sharding(PartitionSpec("batch")))


def constrain_replicated(tree: Any) -> Any:
    """Keeps traced arrays whole on every accelerator, so that each host can read them."""
    return jax.lax.with_sharding_constraint(tree, _get_sharding(PartitionSpec()))


def _gather_messages(text: str, is_error: bool) -> list[tuple[bool, str]]:
    message = bytes([is_error]) + text.encode(errors="backslashreplace")
    padded = np.frombuffer(message[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0"), np.uint8)
    return [
        (bool(row[0]), row[1:].tobytes().rstrip(b"\0").decode(errors="replace"))
        for row in multihost_utils.process_allgather(padded)
    ]


def _get_sharding(spec: PartitionSpec) -> NamedSharding:
    return NamedSharding(Mesh(jax.devices(), ("batch",)), spec)
