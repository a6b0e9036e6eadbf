"""A post-grad graph as commsat sees it: its partitions, its offer, and the plans to splice in."""

from __future__ import annotations

from collections.abc import Sequence

import torch.distributed as dist
from torch.fx import GraphModule, Node

from commsat._declared import Declarations
from commsat._native import Error, Program
from commsat._store import digest

from . import dump, follow, groups, hardware, hazards, nodes, partitions, splice
from .core import Rewrite
from .history import Adoption
from .inputs import Inputs
from .offer import Offer, Plans, outline, output_name


class Described:
    def __init__(self, module: GraphModule, ranks: Sequence[int]) -> None:
        self.module, self.ranks = module, ranks
        self.group, self.device = groups.first_used_by(module)
        self.partitions: list[partitions.Partition] = []
        self.dumps: list[dump.Dump] = []
        self.plans: Plans = []
        """The plans that `replacements` were traced from."""
        self.replacements: list[splice.Replacement] = []

    def offer(self, inputs: Inputs, settings: str, declarations: Declarations) -> Offer:
        own = Offer(
            settings, host=hardware.host(), machine=hardware.machine(self.group, self.device)
        )
        places = {rank: place for place, rank in enumerate(self.ranks)}

        def group_name(collective: Node) -> str:
            members = dist.get_process_group_ranks(nodes.process_group(collective))
            if not places.keys() >= set(members):
                raise Error(
                    f"a collective on the ranks {members} reaches beyond the ranks {self.ranks} "
                    "that agree on this function; the option `ranks` sets those"
                )
            name = f"group {digest(members)[:8]}"
            own.groups[name] = [places[rank] for rank in members]
            return name

        names = {}
        for node in self.module.graph.find_nodes(op="placeholder"):
            if known := inputs.behind(node):
                names[node] = known.name
                if known.replicas:
                    own.replicas[known.name] = [places[r] for r in known.replicas if r in places]
                    own.samples[known.name] = known.sample
                    own.updates[known.name] = known.update
        self.partitions = partitions.find(self.module.graph, declarations)
        for index, partition in enumerate(self.partitions):
            self.dumps.append(dump.write(partition, names, group_name))
            own.dumps.append(self.dumps[-1].text)
            own.inputs.append(list(self.dumps[-1].inputs))
            names |= {x: output_name(index, n) for n, x in enumerate(partition.outputs)}
        return own

    def prepare(self, plans: Plans) -> None:
        """Traces the plans. This may fail, but changes nothing."""
        parts = zip(plans, self.partitions, self.dumps, strict=True)
        self.replacements = [self._trace(plan, part, text) for plan, part, text in parts if plan]
        self.plans = plans

    def _trace(
        self, plan: str, partition: partitions.Partition, text: dump.Dump
    ) -> splice.Replacement:
        needed = ([self.ranks[place] for place in part] for part in Program.parse(plan).groups())
        with groups.standing_in(needed, self.module) as available:
            return splice.trace(plan, partition, text, self.ranks, available)

    def rewrites(self) -> list[Rewrite | None]:
        """For each partition, what the prepared plan does to it."""
        replacements = iter(self.replacements)
        pairs = zip(self.plans, self.dumps, strict=True)
        return [plan and Rewrite.of(next(replacements), text, plan) or None for plan, text in pairs]

    def prepare_to_follow(self, adoption: Adoption, own: Offer) -> None:
        """Traces this graph around the cores of the plans that were made for an earlier one."""
        offers = adoption.rendezvous.offers()
        old = offers[adoption.rendezvous.place]
        if len(own.dumps) != len(old.dumps):
            raise Error(own.failure or "it communicates in other places")
        # A plan takes the names of its values from one rank's graph.
        if len({outline(offer) for offer in offers}) > 1:
            raise Error("the plan was made for ranks whose graphs differ in their operators")
        unchanged = {
            name for name, ranks in own.replicas.items() if ranks == old.replicas.get(name)
        }
        self.replacements = []
        for index, (rewrite, partition) in enumerate(
            zip(adoption.rewrites, self.partitions, strict=True)
        ):
            if rewrite:
                self.replacements.append(
                    follow.trace(rewrite, partition, self.dumps[index], unchanged)
                )
            if own.dumps[: index + 1] == old.dumps[: index + 1]:
                unchanged |= {output_name(index, n) for n in range(len(partition.outputs))}

    def apply(self, adoption: Adoption) -> None:
        """Puts in what has been prepared."""
        graphs = [each.graph for each in self.replacements]
        groups.move_to_copies(graphs, adoption.copy, adoption.rendezvous.key, self.group)
        for replacement in reversed(self.replacements):
            replacement.apply()
        hazards.copy_written_inputs(self.module.graph)
        hazards.realize_before_writes(self.module.graph)
        self.module.graph.lint()
        self.module.recompile()
