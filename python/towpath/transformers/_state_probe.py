"""Finds out whether, and how, a model continues from a restored state.

Some models ignore a cached state unless they are given a single token, and others compute a single
token slightly differently. Neither raises an error, so only running the model shows it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from towpath._errors import Unsupported
from towpath.transformers._stateful_model import StatefulModel, forget_images, named_states

_PREFIX_TOKENS = 16
_FURTHER_TOKENS = 5


@contextlib.contextmanager
def as_when_serving(model: Any) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        with torch.autocast(model.device.type, enabled=False):
            yield
    finally:
        for module in training:
            module.training = True


class _Probe:
    def __init__(self, stateful: StatefulModel) -> None:
        self._stateful = stateful
        vocabulary = stateful.model.get_input_embeddings().weight.shape[0]
        seeded = torch.Generator().manual_seed(0)
        length = _PREFIX_TOKENS + _FURTHER_TOKENS
        self._tokens = torch.randint(vocabulary, (length,), generator=seeded).tolist()
        self._expected = stateful.forward(
            self._tokens, 0, stateful.new_cache(), logits=_FURTHER_TOKENS
        )
        past = stateful.new_cache()
        stateful.forward(self._tokens[:_PREFIX_TOKENS], 0, past)
        self._kv = stateful.keys_and_values(past, _PREFIX_TOKENS)
        self._states = stateful.copy_states(past)
        if [each.nbytes for each in self._states] != stateful.state_sizes:
            raise Unsupported("its states grow with the prompt")
        self._roles = {role for role, each in named_states(past) if each.is_floating_point()}

    def continues(self, step: int) -> bool:
        """Whether it gives the logits of a recompute when it is fed `step` tokens at a time."""
        if not all(self._reads(role, step) for role in self._roles):
            return False
        logits = self._continue(self._restored(), step, len(self._tokens))
        return self._agree(logits, self._expected) and self._generates(step, logits[-1:])

    def _restored(self) -> Any:
        return self._stateful.restore(self._kv, self._states, _PREFIX_TOKENS)

    def _continue(self, past: Any, step: int, end: int) -> torch.Tensor:
        return torch.cat(
            [
                self._stateful.forward(self._tokens[at : at + step], at, past, logits=step)
                for at in range(_PREFIX_TOKENS, end, step)
            ]
        )

    def _reads(self, role: str, step: int) -> bool:
        """Rounding can hide an ignored state in a comparison, but it cannot hide a NaN."""
        past = self._restored()
        for name, tensor in named_states(past):
            if name == role:
                tensor.fill_(torch.nan)
        return bool(self._continue(past, step, _PREFIX_TOKENS + step).isnan().any())

    def _generates(self, step: int, expected: torch.Tensor) -> bool:
        """`generate` works out for itself which tokens the cache has."""
        past = self._restored()
        if step == 1:
            self._continue(past, step, len(self._tokens) - 1)
        model = self._stateful.model
        prompt = torch.tensor([self._tokens], device=model.device)
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            max_new_tokens=1,
            use_cache=True,
            cache_implementation=None,
            output_logits=True,
            return_dict_in_generate=True,
            **{self._stateful.cache_argument: past},
        )
        return self._agree(output.logits[0], expected)

    def _agree(self, logits: torch.Tensor, expected: torch.Tensor) -> bool:
        found, wanted = logits.float(), expected.float()
        errors = (found - wanted).norm(dim=-1) / wanted.norm(dim=-1)
        if self._stateful.model.dtype.itemsize >= 4:
            return bool(errors.max() < 1e-3)
        # In 16 bits, rounding alone can send a token to another expert, so one row proves little.
        return bool(errors.median() < 0.1)


def probe(model: Any, cache_argument: str) -> tuple[StatefulModel, bool]:
    """Also returns whether the model needs its tokens one at a time once it has a state."""
    try:
        with as_when_serving(model):
            forget_images(model)
            stateful = StatefulModel(model, cache_argument)
            trial = _Probe(stateful)
            for step in (_FURTHER_TOKENS, 1):
                if trial.continues(step):
                    return stateful, step == 1
        raise Unsupported("after a restored state, its logits are not those of a recompute")
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as problem:
        raise Unsupported(
            f"the states of {type(model).__name__} cannot be cached: {problem}"
        ) from problem
