"""The thresholds that depend on the device, or that tests override to force a lowering."""

from dataclasses import dataclass, replace

import jax


@dataclass(frozen=True)
class Costs:
    """Thresholds for one kind of device. Work and sizes are counted in array elements."""

    #: Whether the device is a CPU, for lowerings that suit one kind of device only.
    is_cpu: bool
    #: The work that takes as long as launching a kernel in a loop iteration.
    kernel_launch_work: int
    #: The same for an iteration on scalars, whose whole loop is one kernel on a CPU.
    scalar_iteration_work: int
    #: A loop with no more work has no early exit, since testing for errors slows each iteration.
    max_unchecked_work: int
    #: The smallest operand for which a product in a loop is slower sliced and masked than whole.
    min_unmasked_operand: float
    #: Whether a batch of indexed increments of a state always beats a loop.
    #: If not, the iterations must share a matrix product and scatter little.
    scatters_in_parallel: bool
    #: Independent iterations are vectorized if none computes a larger array than this.
    max_batched_iteration: int
    #: Under `jax.grad`, an iteration with larger arrays is recomputed instead of saved.
    max_saved_residual: int
    #: The work in one batch of iterations, which bounds its memory.
    max_batch_work: int
    #: The smallest total work of a loop that repays compiling several segments.
    min_segmented_work: int
    #: The same for a switch between size classes in each iteration.
    min_switched_work: float
    #: The throughput, which relates work to compile time.
    work_per_second: float
    #: A loop is not transformed if both its trip count and its work are below these.
    min_trip_count: int = 32
    min_loop_work: float = 1 << 16
    #: A nest is reordered if the estimated speedup is at least this.
    min_reordering_gain: float = 1.5
    #: A vectorized statement is tiled if it exceeds both `max_batch_work` and this many
    #: times its largest operand.
    max_expansion: float = 4
    #: A nest is not reordered if the private copies for its iterations need more elements.
    max_local_elements: int = 1 << 21
    #: Each segment is compiled separately, so a loop gets as many as have this many
    #: nodes together, between `min_segments` and `max_segments`.
    segment_node_budget: int = 200
    min_segments: int = 4
    max_segments: int = 9
    #: The smallest matrix whose products with many vectors are worth batching.
    min_shared_operand: int = 1 << 8
    #: `jax.grad` copies each batch's residuals into a stack, so batches are this much larger.
    gradient_batch_factor: int = 1
    #: The shortest reversed slice that is read by flipping a slice instead of by a gather.
    min_flipped_length: int = 64
    #: An inner loop with more iterations is not unrolled. On a CPU, XLA compiles a small loop
    #: as one function, but recomputes an unrolled chain for each of its results.
    max_unrolled_trip_count: int = 0
    #: So few iterations cost less to skip one by one than to recompute in groups.
    max_ungrouped_trip_count: int = 64
    #: The capacity of the smallest size class.
    min_class_capacity: int = 16

    def exclude_batching(self) -> "Costs":
        """Return the thresholds under which no loop is vectorized."""
        never = float("inf")
        return replace(
            self, min_reordering_gain=never, max_batched_iteration=0, max_batch_work=1
        )

    def choose_segment_count(self, node_count: int) -> int:
        """Return how many times a body of `node_count` nodes is worth compiling."""
        count = self.segment_node_budget // max(node_count, 1)
        return min(max(count, self.min_segments), self.max_segments)


CPU = Costs(
    is_cpu=True,
    kernel_launch_work=1 << 9,
    scalar_iteration_work=1 << 5,
    max_unchecked_work=1 << 26,
    min_unmasked_operand=1 << 8,
    scatters_in_parallel=False,
    max_batched_iteration=1 << 15,
    max_saved_residual=1 << 9,
    max_batch_work=1 << 19,
    min_segmented_work=1 << 20,
    min_switched_work=1 << 19,
    work_per_second=4e9,
    gradient_batch_factor=8,
)

# An iteration costs microseconds and a conditional several times that, whatever its work.
ACCELERATOR = Costs(
    is_cpu=False,
    kernel_launch_work=1 << 22,
    scalar_iteration_work=1 << 22,
    max_unchecked_work=1 << 38,
    min_unmasked_operand=float("inf"),
    scatters_in_parallel=True,
    max_batched_iteration=1 << 24,
    max_saved_residual=1 << 24,
    max_batch_work=1 << 26,
    min_segmented_work=1 << 32,
    min_switched_work=float("inf"),
    work_per_second=5e11,
    max_unrolled_trip_count=16,
    max_ungrouped_trip_count=12,
)


def get_default_platform() -> str:
    """Return the platform of the default device, which the runtime sets for each call."""
    device = jax.config.jax_default_device
    return getattr(device, "platform", device) or jax.default_backend()


def get_device_costs() -> Costs:
    return CPU if get_default_platform() == "cpu" else ACCELERATOR
