"""Links as a user would write them from the manual. Between them they use every hook and extra of a step."""

import torch

import sparsefn as sf


def _count(params, step):
    return {"step": torch.tensor(0) + step}


def _counted(updates, state, params):
    return updates, {"step": state["step"] + 1}


def watching(stage):
    """It keeps its arguments themselves, which a driver must not go on to overwrite."""

    def init(params):
        blank = torch.zeros_like(params["fc2.weight"])
        return {"weight": blank, "grad": blank.clone(), "view": blank.clone()}

    def update(updates, state, params, grads, viewed):
        grad = grads.get("fc2.weight", state["grad"])
        return updates, {
            "weight": params["fc2.weight"],
            "grad": grad,
            "view": viewed()["fc2.weight"],
        }

    return sf.Transform(init, update, name="watch", stage=stage)


def squashing(stage):
    def update(updates, state, params):
        return {name: (9 * step).tanh() / 9 for name, step in updates.items()}, state

    return sf.Transform(lambda params: {}, update, name="squash", stage=stage)


def reshaping_the_loss():
    return sf.Transform(
        _count,
        _counted,
        name="reshape",
        stage="penalty",
        penalty=lambda view, state: sum(x.square().sum() for x in view.values()) / 100,
        loss=lambda loss, state, seen, share: loss * (1 + state["step"] / 10),
    )


def pruning_small_weights():
    """A pruner at the default stage, whose mask grows at every step."""

    def init(params):
        return {"mask": {"fc1.weight": torch.ones_like(params["fc1.weight"], dtype=torch.bool)}}

    def pruned(params, state):
        return {"mask": {n: m & (params[n].abs() > 0.05) for n, m in state["mask"].items()}}

    def update(updates, state, params):
        growing = state["growing"]
        fresh = pruned(params, state)["mask"]
        masks = {n: torch.where(growing, fresh[n], m) for n, m in state["mask"].items()}
        return updates, {"mask": masks, "growing": growing}

    return sf.Transform(
        lambda params: {**init(params), "growing": torch.tensor(True)},
        update,
        name="small",
        masks=lambda state: state["mask"],
        oneshot=lambda params, state: {**pruned(params, state), "growing": torch.tensor(False)},
    )


def releasing_a_mask():
    """Its mask is in force from the start, and lets every weight back at the first update."""

    def init(params):
        return {"mask": {"fc2.weight": params["fc2.weight"].abs() > 0.1}}

    def released(params, state):
        return {"mask": {name: mask | True for name, mask in state["mask"].items()}}

    return sf.Transform(
        init,
        lambda updates, state, params: (updates, released(params, state)),
        name="release",
        masks=lambda state: state["mask"],
        frozen=lambda params, state: ["fc1.bias"],
        oneshot=released,
    )


def learning_a_gain():
    """A view with a learned tensor, and a probe whose observations reach `update`."""

    def init(params):
        zero = params["fc2.bias"].new_zeros(())
        return {"learned": {"gain": zero}, "total": zero.clone()}

    def update(updates, state, params, seen):
        return updates, {**state, "total": state["total"] + seen.get("fc2.weight", 0)}

    def view(params, state):
        return {"fc2.bias": params["fc2.bias"] * state["learned"]["gain"].exp()}

    def finalize(leaves, state, partial):
        bias = view({"fc2.bias": leaves["fc2.bias"].dense()}, state)["fc2.bias"]
        return {"fc2.bias": sf.Compressed(bias, bias.dtype)}

    def learn(state, updates):
        return {**state, "learned": {"gain": state["learned"]["gain"] + updates["gain"]}}

    return sf.Transform(
        init,
        update,
        name="gain",
        stage="adapt",
        view=view,
        learn=learn,
        probes=lambda view, state: {"fc2.weight": lambda x: (x, x.detach().abs().mean())},
        finalize=finalize,
    )
