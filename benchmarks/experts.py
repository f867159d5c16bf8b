"""How well each expert of a mixture is solved, by the number of tokens that its router gave it.

The mixture is cut from a trained model: each expert is a random part of one of SmolLM2's MLPs, and it
runs on that layer's real inputs under an uneven router. An expert's error is that of its output on
held-out tokens that are routed to it. It is compared with rounding to the nearest level, and with the
same expert solved as a dense layer on all tokens.

    python -m benchmarks.experts TEXT_FILE
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import sparsefn as sf

NAME, LAYER, EXPERTS, WIDTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 6, 8, 256
CALLS, TESTS, LENGTH = 16, 48, 256


class Mixture(nn.Module):
    def __init__(self, mlp, tokens):
        super().__init__()
        sizes = {"hidden_size": tokens.shape[1], "intermediate_size": WIDTH}
        config = transformers.MixtralConfig(**sizes, num_local_experts=EXPERTS)
        config._experts_implementation = "grouped_mm"
        self.experts = MixtralExperts(config)
        for at in range(EXPERTS):
            rows = torch.randperm(mlp.up_proj.out_features)[:WIDTH]
            gate, up = mlp.gate_proj.weight[rows], mlp.up_proj.weight[rows]
            self.experts.gate_up_proj[at] = torch.cat([gate, up])
            self.experts.down_proj[at] = mlp.down_proj.weight[:, rows]
        self.centre, self.directions = tokens.mean(0), torch.randn(tokens.shape[1], EXPERTS)
        self.directions /= ((tokens - self.centre) @ self.directions).std(0)

    def route(self, x):
        return ((x - self.centre) @ self.directions - torch.linspace(0, 3.5, EXPERTS)).topk(2)

    def forward(self, x):
        scores, chosen = self.route(x)
        return self.experts(x, chosen, scores.softmax(-1))


class Dense(nn.Module):
    def __init__(self, gate_up, down):
        super().__init__()
        self.gate_up, self.down = nn.Parameter(gate_up.clone()), nn.Parameter(down.clone())

    def forward(self, x):
        gate, up = F.linear(x, self.gate_up).chunk(2, -1)
        return F.linear(F.silu(gate) * up, self.down)


def solved(model, where, make, batches):
    tx, data = make(where), {"model": model, "batches": batches} if batches else {}
    return list(sf.dense(sf.finalize(tx, *sf.oneshot(tx, sf.params(model), **data))).values())


def layer_inputs(text):
    model = transformers.AutoModel.from_pretrained(NAME, dtype=torch.float32)
    del model.layers[LAYER + 1 :]
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids
    seen, mlp = [], model.layers[LAYER].mlp
    mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0][0]))
    windows = torch.tensor(ids).split(LENGTH)[:-1]
    for at in torch.randperm(len(windows))[: CALLS + TESTS]:
        model(windows[at][None], use_cache=False)
    return mlp, seen[:CALLS], torch.cat(seen[CALLS:])


@torch.no_grad()
def main(mlp, batches, tests):
    torch.manual_seed(0)
    mixture = Mixture(mlp, torch.cat(batches))
    counts = mixture.route(torch.cat(batches)).indices.flatten().bincount(minlength=EXPERTS)
    chains = {
        "4 bits": lambda where: sf.quantize(where, sf.formats.integer(4, group=64)),
        "50% pruned": lambda where: sf.prune(where, 0.5),
    }
    for title, make in chains.items():
        stacks = {
            "no data": solved(mixture, sf.weights(mixture), make, None),
            "in the mixture": solved(mixture, sf.weights(mixture), make, batches),
        }
        rows = {}
        for at in range(EXPERTS):
            alone = Dense(*(stack[at] for stack in mixture.parameters()))
            x = tests[(mixture.route(tests).indices == at).any(1)]
            versions = {key: [stack[at] for stack in found] for key, found in stacks.items()}
            versions["as a dense layer"] = solved(alone, "*", make, batches)
            errors = {
                k: (Dense(*v)(x) - alone(x)).norm() / alone(x).norm() for k, v in versions.items()
            }
            rows[f"expert {at}"] = {"tokens": int(counts[at])} | {
                k: float(e) for k, e in errors.items()
            }
        print(sf.Table(rows, f"Relative error, {title}"))


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        main(*layer_inputs(Path(sys.argv[1]).read_text("utf-8")[:400_000]))
