"""Reference optimizers for stock tables, where a fused one has no unsharded equal."""

import torch
from torchrec import optim


class RowFormula(torch.optim.Optimizer):
    """Adam with decoupled decay and LAMB, as optax defines them, taking each row as a layer."""

    def __init__(self, params, lamb, rowwise, lr, eps=1e-8, weight_decay=0.0, betas=(0.9, 0.999)):
        super().__init__(params, {"lr": lr})
        self.lamb, self.rowwise = lamb, rowwise
        self.eps, self.decay, self.betas = eps, weight_decay, betas

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        (w,) = group["params"]
        (beta1, beta2), state = self.betas, self.state[w]
        squares = w.grad.square().mean(1, keepdim=True) if self.rowwise else w.grad.square()
        step = state["step"] = state.get("step", 0) + 1
        m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * w.grad
        v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * squares
        update = m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + self.eps)
        update += self.decay * w
        if self.lamb:
            norms = w.norm(dim=1, keepdim=True), update.norm(dim=1, keepdim=True)
            update *= torch.where((norms[0] > 0) & (norms[1] > 0), norms[0] / norms[1], 1)
        w -= group["lr"] * update


EQUIVALENTS = {
    optim.SGD: torch.optim.SGD,
    optim.Adagrad: torch.optim.Adagrad,
    optim.Adam: torch.optim.AdamW,
    optim.PartialRowWiseAdam: lambda params, **o: RowFormula(params, False, True, **o),
    optim.LAMB: lambda params, **o: RowFormula(params, True, False, **o),
    optim.PartialRowWiseLAMB: lambda params, **o: RowFormula(params, True, True, **o),
}


class OnTouchedRows:
    """Steps a stock table with a dense optimizer, then puts back the rows not looked up."""

    def __init__(self, weight, optimizer_class, options):
        options = dict(options)
        self.weight, self.limit = weight, options.pop("max_gradient", None)
        self.optimizer = EQUIVALENTS.get(optimizer_class, optimizer_class)([weight], **options)

    @torch.no_grad()
    def step(self, touched):
        if self.limit is not None:
            torch.nn.utils.clip_grad_value_([self.weight], self.limit)
        untouched = torch.ones(len(self.weight), dtype=torch.bool)
        untouched[touched] = False
        before = {key: array.clone() for key, array in self._arrays().items()}
        self.optimizer.step()
        self.optimizer.zero_grad()
        for key, array in self._arrays().items():
            array[untouched] = before[key][untouched] if key in before else 0

    def _arrays(self):
        state = self.optimizer.state[self.weight]
        return {"weight": self.weight} | {key: state[key] for key in state if key != "step"}
