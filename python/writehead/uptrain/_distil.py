"""The two models, and the steps that bring one's predictions toward the other's."""

import math
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

import writehead.transformers  # noqa: F401 (registers the attention)
from writehead.uptrain._error import UptrainError

WARM_UP = 0.05  # of the steps
LARGEST_EXPONENT = math.log(sys.float_info.max)


def load_model(name: str | Path) -> Any:
    """In f32, and without dropout."""
    model: Any = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="writehead"
    )
    return model.eval().requires_grad_(False)


def stored_types(folder: Path) -> dict[str, torch.dtype]:
    types: dict[str, torch.dtype] = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names = file.keys()
            types |= {name: file.get_tensor(name).dtype for name in names}
    return types


class Distiller:
    def __init__(self, original: str, converted: Path, everything: bool) -> None:
        self.teacher, self.student = load_model(original), load_model(converted)
        if self.teacher.config.vocab_size != self.student.config.vocab_size:
            raise UptrainError(f"{converted} and {original} differ in their vocabularies")
        self.types = stored_types(converted)
        self.trained: dict[str, torch.Tensor] = {}  # by their names in the files
        for name, parameter in self.student.named_parameters():
            if not everything and "attn." not in name:
                continue
            if not (stored := self.stored_name(name)):
                raise UptrainError(f"{converted} has no {name} in a safetensors file")
            self.trained[stored] = parameter.requires_grad_()
        # Adam moves every weight about equally far, and tensors differ much in their size.
        groups = [
            {
                "params": [parameter],
                "size": max(parameter.detach().square().mean().item(), 1e-6) ** 0.5,
            }
            for parameter in self.trained.values()
        ]
        self.optimizer = torch.optim.Adam(groups, betas=(0.8, 0.99), fused=True)

    def stored_name(self, name: str) -> str | None:
        spellings = name, name.removeprefix(self.student.base_model_prefix + ".")
        return next((spelling for spelling in spellings if spelling in self.types), None)

    def new_tensors(self) -> dict[str, torch.Tensor]:
        """By their names in the files, which may hold a tied tensor twice."""
        return {
            stored: parameter.detach()
            for name, parameter in self.student.named_parameters(remove_duplicate=False)
            if parameter.requires_grad and (stored := self.stored_name(name))
        }

    def predict(self, ids: torch.Tensor, bf16: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """The teacher's probabilities and the student's log-probabilities after each token."""
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            theirs = self.teacher(ids[None], use_cache=False).logits[0]
            ours = self.student(ids[None], use_cache=False).logits[0]
        return theirs.softmax(-1, torch.float32), ours.log_softmax(-1, torch.float32)

    def step(self, windows: list[torch.Tensor], rate: float, bf16: bool) -> float:
        """One update. Returns the windows' mean KL before it."""
        tokens, total = sum(map(len, windows)), 0.0
        for ids in windows:
            theirs, ours = self.predict(ids, bf16)
            total += divergence(theirs, ours.detach()) / tokens
            torch.autograd.backward(ours, theirs.div_(-tokens))  # the mean KL's gradient
        if not math.isfinite(total):
            raise UptrainError("the loss is not finite; try a lower --learning-rate")
        torch.nn.utils.clip_grad_norm_(self.trained.values(), 1.0)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["size"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total

    @torch.no_grad()
    def score(self, windows: list[torch.Tensor]) -> tuple[float, float]:
        """The student's perplexity and its mean KL from the teacher."""
        tokens, loss, total = sum(len(ids) - 1 for ids in windows), 0.0, 0.0
        for ids in windows:
            theirs, ours = self.predict(ids[:-1])
            loss -= ours.gather(1, ids[1:, None]).sum().item()
            total += divergence(theirs, ours)
        return math.exp(min(loss / tokens, LARGEST_EXPONENT)), total / tokens

    @torch.no_grad()
    def round_as_stored(self) -> None:
        for name, parameter in self.trained.items():
            parameter.copy_(parameter.to(self.types[name]))

    def state(self) -> dict[str, Any]:
        return {"weights": self.trained, "optimizer": self.optimizer.state_dict()}

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        for name, parameter in self.trained.items():
            parameter.copy_(state["weights"][name])
        self.optimizer.load_state_dict(state["optimizer"])


def divergence(theirs: torch.Tensor, ours: torch.Tensor) -> float:
    """The sum of KL(theirs || ours), a few rows at a time so that they stay in the CPU's cache."""
    rows = zip(torch.split(theirs, 8), torch.split(ours, 8), strict=True)
    return sum((p.clamp_min(1e-30).log_().sub_(log_q).mul_(p)).sum().item() for p, log_q in rows)


def rate_at(step: int, steps: int) -> float:
    """Rises to 1, and then falls in a line."""
    return min((step + 1) / (WARM_UP * steps + 1), (steps - step) / ((1 - WARM_UP) * steps), 1)
