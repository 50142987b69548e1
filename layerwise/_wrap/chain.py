"""Several optimizers that look like one: their groups in order, one state and one checkpoint."""

from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from itertools import chain, count
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from .._checkpoint.state_dicts import check_fit
from .._options import Group
from .._step.work import members_of


class Chain:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)

    def __getitem__(self, index: int) -> Optimizer:
        return self.optimizers[index]

    def __getattr__(self, name: str) -> Callable[[], None]:
        """`train` and `eval`, if any of the optimizers has them."""
        optimizers = self.optimizers if name in ("train", "eval") else ()
        if not (methods := [getattr(each, name) for each in optimizers if hasattr(each, name)]):
            raise AttributeError(name)

        def call_each() -> None:
            for method in methods:
                method()

        return call_each

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.optimizers))

    @property
    def param_groups(self) -> list[Group]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        for optimizer, share in zip(self.optimizers, self._shares(groups), strict=True):
            optimizer.param_groups = share

    @property
    def defaults(self) -> Group:
        """Those that all have, since a scheduler takes them to be in every group."""
        first, *others = (optimizer.defaults for optimizer in self.optimizers)
        return {key: value for key, value in first.items() if all(key in o for o in others)}

    @property
    def state(self) -> MutableMapping[Tensor, Any]:
        return _JointState(self.optimizers)

    @state.setter
    def state(self, state: MutableMapping[Tensor, Any]) -> None:
        entries = dict(state)
        for optimizer in self.optimizers:
            params = members_of(optimizer.param_groups)
            optimizer.state = defaultdict(dict, {p: entries[p] for p in params if p in entries})

    def _shares(self, groups: list[Group]) -> Iterator[list[Group]]:
        """Groups beyond the known ones belong to the last optimizer."""
        for optimizer in self.optimizers[:-1]:
            size = len(optimizer.param_groups)
            yield groups[:size]
            groups = groups[size:]
        yield groups

    def join(self, state_dicts: Sequence[StateDict]) -> StateDict:
        """Numbers the parameters through, as one optimizer would. Other keys get a prefix."""
        joint: StateDict = {"state": {}, "param_groups": []}
        numbers = count()
        for place, (optimizer, saved) in enumerate(zip(self.optimizers, state_dicts, strict=True)):
            if not {"state", "param_groups"} <= saved.keys():
                raise ValueError(
                    f"{type(optimizer).__name__}'s checkpoint does not have torch's layout, so it "
                    "cannot be joined with others: wrap it in a LARC of its own"
                )
            renumbered = {key: next(numbers) for key in members_of(saved["param_groups"])}
            for group in saved["param_groups"]:
                joint["param_groups"].append(
                    group | {"params": [*map(renumbered.get, group["params"])]}
                )
            for key, state in saved["state"].items():
                joint["state"][renumbered.get(key, f"{place}.{key}")] = state
            joint |= {
                f"{place}.{k}": v for k, v in saved.items() if k not in ("state", "param_groups")
            }
        return joint

    def split(self, joint: StateDict) -> Iterator[StateDict]:
        check_fit(self.param_groups, joint, None)
        # A distributed checkpoint names the parameters, and "0.weight" looks like a prefixed key.
        params = set(members_of(joint["param_groups"]))
        other_state = {key: value for key, value in joint["state"].items() if key not in params}
        for place, groups in enumerate(self._shares(joint["param_groups"])):
            renumbered = dict(zip(members_of(groups), count()))
            state = {
                new: joint["state"][old] for old, new in renumbered.items() if old in joint["state"]
            }
            yield {
                "state": state | _with_prefix(other_state, f"{place}."),
                "param_groups": [
                    g | {"params": [*map(renumbered.get, g["params"])]} for g in groups
                ],
                **_with_prefix(joint, f"{place}."),
            }


def _with_prefix(entries: dict[Any, Any], prefix: str) -> dict[Any, Any]:
    named = ((key, value) for key, value in entries.items() if isinstance(key, str))
    return {key.removeprefix(prefix): value for key, value in named if key.startswith(prefix)}


class _JointState(MutableMapping[Tensor, Any]):
    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers = optimizers

    def _home(self, param: Tensor) -> Any:
        for optimizer in self._optimizers:
            if param in optimizer.state:
                return optimizer.state
        for optimizer in self._optimizers:
            if any(member is param for member in members_of(optimizer.param_groups)):
                return optimizer.state
        return self._optimizers[-1].state

    def __contains__(self, param: object) -> bool:
        return any(param in optimizer.state for optimizer in self._optimizers)

    def get(self, param: Tensor, default: Any = None) -> Any:
        return next((o.state[param] for o in self._optimizers if param in o.state), default)

    def __getitem__(self, param: Tensor) -> Any:
        return self._home(param)[param]

    def __setitem__(self, param: Tensor, state: Any) -> None:
        self._home(param)[param] = state

    def __delitem__(self, param: Tensor) -> None:
        del self._home(param)[param]

    def __iter__(self) -> Iterator[Tensor]:
        return chain.from_iterable(optimizer.state for optimizer in self._optimizers)

    def __len__(self) -> int:
        return sum(len(optimizer.state) for optimizer in self._optimizers)
