"""Every bound on the work of an analysis. Reaching one may leave a kernel UNKNOWN, and never passes a wrong one."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Limits:
    # The work on one target, by phase. A step is about a query of isl: see `budget.py`.
    tracing_steps: int = 400_000
    safety_steps: int = 500_000
    equality_steps: int = 500_000
    float_steps: int = 500_000
    search_steps: int = 400_000
    explaining_steps: int = 200_000
    contrast_steps: int = (
        4_000  # Of those, to write a wrong formula beside the spec's. As many again find where they part.
    )
    cached_steps: int = 100_000  # Of earlier targets, past which the caches are emptied. Well below each of those.

    # Tracing host code.
    regions: int = 200  # Of sizes, each with a Plan of its own.
    pinned_values: int = 16  # Values of sizes that each need a trace, before the rest is only sampled.
    sampled_sizes: int = 48  # Points of that rest.
    plan_steps: int = 4096  # Launches and torch operations in one Plan.
    sampled_plan_steps: int = 64  # A loop on the host makes a Plan at a large size too long to be worth proving.
    route_steps: int = 4096  # Python instructions of a call that is compared with those at other regions.
    answer_sets: int = 128  # To what a function asks about its environment.
    stride_combinations: int = 32  # Of unusual strides and offsets that are traced.
    later_calls: int = 1024  # Of a function whose state goes on changing.
    long_later_calls: int = 128  # A function of many steps gets fewer, down to these.
    settling_calls: int = 4  # Calls, or passes over the domain, in which a cache has to fill.
    first_states: int = 4  # That first calls leave. Of more, only the first and the last are followed.
    value_paths: int = 32  # Through host code that tests the values of tensors.
    value_tests: int = 12  # On one such path.
    checked_rank: int = 10  # Of an operator's call that is tried on tiny tensors.
    constant_elements: int = 256  # Of a CPU tensor that a formula spells out.
    torch_power: int = 8  # The exponent of an integer tensor.
    recorded_elements: int = 16  # Of a recorded integer tensor whose values are spelt out.
    uncut_layers: int = 8  # Of a network, one on another, that one proof takes whole.
    network_tensors: int = 24  # A reference with more inputs and weights than these counts as a network.
    chosen_calls: int = 256  # That the choices in the arguments of one target make.
    reference_regions: int = 16  # In which a reference's calls are traced.
    reference_operations: int = 2048  # In one call of a reference.
    reference_sizes: int = 8  # Values of a size that a reference needs as a plain number.
    reference_visits: int = 12  # Sizes past those, that the kernel singles out, at which it is still compared.
    reference_trips: int = 16  # A reference's loop of up to this constant count is unrolled.
    defining_inputs: int = 96  # That are tried, to show that a spec is defined somewhere.
    module_bytes: int = 300 << 20  # Of a module that is built in full, to compare its initial weights.
    host_counterparts: int = 8  # Values of a reference that one step of Python's on a float is compared with.
    scalar_operations: int = 16  # That torch may do unasked. With more, a host loop could do a small task.
    kept_builds: int = 1 << 12  # In the memory of one process.

    # Lowering and interpreting a kernel.
    statements: int = 200_000  # After unrolling and inlining.
    operations: int = 500_000  # Likewise.
    sampled_trips: int = 8  # Of a `static_range`. If they show that it will be far past `statements`, it is refused.
    call_depth: int = 32  # Of one @triton.jit function within another.
    constant_size: int = 1 << 12  # Bits of a compile-time integer, or items of a tuple or a string.
    size_power: int = 8  # The exponent of a size.
    libdevice_power: int = 8  # The exponent of a `pow` that becomes a product.
    unrolled_trips: int = 8  # Of a loop that is written out,
    unrolled_operations: int = 400  # and of all its trips together.
    table_entries: int = 16  # In a table of pointers.
    joins: int = 2  # Rounds of a loop before widening starts.
    widenings: int = 500  # For each variable of a loop. A widening that needs more is taken to be none.
    stacked_stores: int = 4  # To one buffer. More are read through a search tree.
    config_paths: int = 2048  # Choices of configs, times the cases of sizes that compile differently.
    config_choices: int = 1 << 16  # Choices of configs that share one of those paths.
    specialisations: int = 100  # Of one launch, that are compiled.

    # Terms and polyhedra.
    recursion_depth: int = 12_000  # Frames. They fit the usual 8 MB stack.
    chain_depth: int = 200_000  # Frames, on a stack of its own, for a proof that those were too few for.
    expanded_power: int = 1 << 12  # An exponent that is multiplied out.
    evaluated_points: int = 1 << 25  # Of a reduction or a scan's state, in memory at once.
    evaluated_products: int = 1 << 30  # In one sum of products.
    scanned_elements: int = 1 << 28  # Over all the steps of one scan.
    kept_values: int = 1 << 14  # Of terms, by one domain.
    isl_operations: int = 100_000  # For one query.
    disjuncts: int = 96  # Past this, a disjunction is left out, which only loses precision.
    split_extremes: int = 3  # Minima and maxima in a claim that is proved by cases.
    denied_instances: int = 8  # Named elements at which one query tries what holds at no element.
    projected_constraints: int = 40  # On a dimension that is eliminated exactly.
    lemma_coefficient: int = 1 << 13  # Each round multiplies them. Only a claim about overflow needs large ones.
    dead_ends: int = 60  # That one search for a least point may meet.

    # Proving values equal.
    steps_before_replay: int = 8_000  # Of a proof. It changes what a finding says, never the verdict.
    steps_before_cheap_replay: int = 500  # The same, where the inputs are small and any one fault will do.
    steps_before_float_replay: int = 5_000  # After that replay, before one that rounds.
    family_members: int = 256  # Analyses among which those that differ only in their blocks are looked for.
    general_steps: int = 20_000  # Of the one proof for such a family. Past this, each member is proved.
    separate_causes: int = 4  # Of undefined values in one output. More are first ruled out together.
    monomials: int = 4000  # In one expanded product.
    nested_rewrites: int = 200  # By loaded rules, each within the result of the last.
    case_splits: int = 200  # In one comparison.
    linear_parts: int = 64  # Reads of a tensor in two terms that are compared by its coefficients.
    open_cases: int = 8  # Past this many, one stands for all the others.
    expanded_depth: int = 4  # Deeper terms are matched stage by stage before they are expanded.
    split_choices: int = 4  # Choices on floats that a proof splits on, one within another.
    zero_cases: int = 8  # Ways for one divisor to be 0 that are told apart.
    summand_positions: int = 3  # Guesses at where a term of one sum lies in the other.
    short_reduction: int = 16  # Points of a reduction that may be written out,
    short_prefix: int = 7  # or, if its length moves with an index, these: taps, but not a block.
    sorted_lanes: int = 8  # Of the result of `tl.sort` or `tl.topk`, for it to have a formula.
    ranked_rounds: int = 64  # Rounds of a top-k whose results are read as one formula of the rank.
    unrolled_taps: int = 8  # Reads that a kernel has more than its spec, for the two to be matched tap by tap.
    unrolled_points: int = 512  # Of all its variables together.
    z3_steps: int = 2_000_000  # Not seconds, so a verdict does not depend on the machine.
    z3_cpu_seconds: int = 10  # Z3 does not count its work on algebraic numbers.
    quick_degree: int = 4  # Of a product. Z3 may take seconds on a higher one, so the replays go first.
    z3_power: int = 16  # Z3 gets a higher power as an unknown function.
    state_cells: int = 8  # Elements of a loop's state that are solved together.
    invariant_degree: int = 3  # Of a polynomial of that state.

    # Functions of one variable.
    cells: int = 3000  # Into which one proof cuts the range.
    cell_runs: int = 16  # Ways in which the branches and overflows of one function may go on a cell.
    shape_nodes: int = 160  # Of such a function.
    sampled_shapes: int = 400  # Of a kernel or a spec, among which approximations are looked for.
    gap_proofs: int = 16  # For one output.
    # Proving a bound in floats.
    index_orders: int = 24  # Ways to pair the indices of two values.
    triangle_sides: int = 5  # Magnitudes in a bound, of which another is tried as the sum.
    counted_points: int = 1 << 16  # A sum whose box has more is counted again, by isl.
    bound_expansions: int = 4  # Layers of names that are opened to compare two bounds.
    mask_splits: int = 400  # Of reductions and of the whole proof, for one output.

    # Searching for witnesses. Work is counted in the operations of a replay.
    replay_work: int = 250_000  # For one replay.
    writer_queries: int = 32  # Ranges of offsets whose writers are asked for separately.
    writers: int = 1 << 14  # Programs that may write one such range.
    tracked_integer: int = 1 << 192  # A hash multiplies without end. Past this, it is taken never to come back.
    listed_elements: int = 1 << 12  # Of a tensor that a loaded theory drew, in a witness.
    drawn_elements: int = 1 << 20  # Of a tensor that a theory draws.
    draws: int = 32  # Attempts at one,
    redrawn_elements: int = 1 << 10  # and their elements in all. Only a small tensor gets a second draw.
    predicate_rounds: int = 64  # Of drawing again the elements that break a predicate.
    search_work: int = 100_000  # For the first search for a fault,
    late_search_work: int = 4_000  # and for one after many misses, or for a smaller witness.
    slow_attempt: int = 4_000  # One input that costs more is slow to try.
    all_slow_work: int = 150_000  # For the slow attempts at a wrong value that show nothing.
    misses: int = 24  # Searches for one fault that may find nothing, before the rest are left UNKNOWN.
    landmarks: int = 6  # Constants of a kernel near which a search looks.
    compared_rows: int = 128  # Of an output that is compared row by row,
    compared_elements: int = 2048  # and its elements, if all are.
    replay_reads: int = 1 << 24  # Elements that one torch operation reads at once.
    smoke_work: int = 20_000  # For the replay that comes before a long proof.
    glance_work: int = 40_000  # For those that round, beside it.
    precision_work: int = 250_000  # For one replay that looks for a loss of precision,
    precision_search_work: int = 240_000  # for one search,
    all_precision_work: int = 300_000  # and for all that find nothing.
    unaimed_work: int = 100_000  # For those that no proof in floats has aimed.
    precision_branches: int = 4  # On the sizes, on each side of which it looks.
    chain_replay_elements: int = 1 << 33  # That the replays of one chain compute, over all their operations.

    # Explaining a finding.
    listed_operations: int = 8  # Of torch's that are not allowed, in one note.
    sweep_work: int = 1_500  # Shared among the sizes. A single size gets a longer sweep.
    typical_work: int = 10_000  # For a witness at typical sizes.
    filled_tiles: int = 4  # Sizes that fill a tile, at which the fault is tried.
    blamed_lanes: int = 1 << 23  # Values that are compared to find the line at fault.
    picture_patches: int = 512  # In the picture of an access.
    picture_executions: int = 64  # Of each of two accesses that race.
    tabled_uses: int = 12  # Past this many regions and configs, a safe access has the whole extent as its range.

    def more_than(self, name: str, what: str) -> str:
        """For the reason of an UNKNOWN, as in "more than 2048 combinations (limit `config_paths`)"."""
        return f"more than {getattr(self, name)} {what} (limit `{name}`)"

    def cite(self, name: str) -> str:
        """For the end of a reason that does not give the value itself."""
        return f"(limit `{name}` = {getattr(self, name)})"


LIMITS = Limits()
