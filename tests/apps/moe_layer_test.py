"""The MoE example agrees with the same layer in PyTorch on one process: moe_layer_test.py PROGRAM."""

import json
import subprocess
import sys

import torch


def check(ranks):
    report = json.loads(subprocess.run([sys.argv[1], str(ranks)], capture_output=True, check=True).stdout)

    def read(name, field):
        return torch.tensor(report[name][field], dtype=torch.float64).view(-1, report[name]["columns"])

    inputs = {name: read(name, "value").requires_grad_() for name in ("x", "gate", "up", "down")}
    x, gate, up, down = inputs.values()
    hidden, experts = gate.shape
    weights, ids = (x @ gate).softmax(1).topk(2)
    assert len(ids.unique()) == experts
    activations = torch.einsum("th,tkhi->tki", x, up.view(experts, hidden, -1)[ids]).tanh()
    y = torch.einsum("tk,tki,tkih->th", weights, activations, down.view(experts, -1, hidden)[ids])
    y.backward(read("y", "gradient"))
    torch.testing.assert_close(read("y", "value"), y, rtol=1e-4, atol=2e-5)
    for name, tensor in inputs.items():
        torch.testing.assert_close(read(name, "gradient"), tensor.grad, rtol=1e-4, atol=2e-5)
    return report


reports = [check(ranks) for ranks in (1, 2, 3, 4)]
assert all(report["y"] == reports[0]["y"] and report["x"] == reports[0]["x"] for report in reports), "bits differ"
