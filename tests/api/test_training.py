"""Autograd around the op: routing, modules, autocast, checkpointing and torch.compile."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from moe_dispatch import ExpertWeights, InvalidInputError, LoRA, MoELayer, Router, UnsupportedError, route
from moe_dispatch.api.routing import SCORINGS
from moe_dispatch.testing.cases import DEVICE, make_case, make_lora, normal, same_bits
from moe_dispatch.testing.gradients import expected_gradients, gradients, plain_gradients, trainable
from moe_dispatch.testing.suite.checks import ACTIVATIONS, assert_gradients, check_gradients, gradient_for
from tests.api.test_compile import COMPILER

small = functools.partial(make_case, hidden=64, intermediate=32)


def close(got, wanted, share=1e-5):
    return (got.cpu().double() - wanted.cpu()).norm() <= share * wanted.norm()


def make_layer(dtype=torch.float32):
    weights = small(dtype=dtype, bias=True).weights.map_tensors(lambda _, tensor: nn.Parameter(tensor))
    return MoELayer(weights, Router(weight=nn.Parameter(normal(4, 64) / 8), bias=normal(4), k=2))


def step(function, layer, hidden):
    hidden = hidden.detach().requires_grad_()
    layer.zero_grad()
    function(hidden).float().square().sum().backward()
    return [hidden.grad, *(parameter.grad for parameter in layer.parameters())]


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_the_gradient_of_route(scoring, renormalize, softcap):
    logits, d_weights = (3 * normal(2, 5, 8)).requires_grad_(), normal(2, 5, 3)
    rule = {"scoring": scoring, "renormalize": renormalize, "softcap": softcap, "groups": 4, "top_groups": 2}
    weights, ids = route(logits, 3, bias=normal(8), routed_scaling_factor=2.5, **rule)
    plain = SCORINGS[scoring](softcap * (logits.double() / softcap).tanh() if softcap else logits.double())
    plain = plain.gather(-1, ids.long())
    plain = 2.5 * plain / (plain.sum(-1, keepdim=True) if renormalize else 1)
    (got,) = torch.autograd.grad(weights, logits, d_weights, create_graph=True)
    assert close(got, torch.autograd.grad(plain, logits, d_weights.double())[0].double())
    with pytest.raises(UnsupportedError, match="double backward"):
        got.sum().backward()


@pytest.mark.parametrize("scoring", SCORINGS)
def test_masked_logits_get_zeros(scoring):
    logits = torch.tensor([[1.0, -torch.inf, -torch.inf, 2.0]], device=DEVICE, requires_grad=True)
    route(logits, 3, scoring=scoring).weights[0, 0].backward()
    assert logits.grad.isfinite().all() and not logits.grad[0, 1:3].any()


@pytest.mark.parametrize("shape", [(8,), (5, 8), (2, 5, 8)])
def test_routing_weights_may_be_scaled_in_place(shape):
    logits = normal(*shape).requires_grad_()
    both = route(logits, 2).weights.mul_(2), route(logits, 2, routed_scaling_factor=2).weights
    assert close(*(torch.autograd.grad(weights.square().sum(), logits)[0] for weights in both))


def test_rounded_activations_pass_gradients_straight_through():
    case = small(dtype=torch.float32, quant="fp8")
    d_out, rounding = gradient_for(case), case.explain("torch").activation_format
    wanted = plain_gradients(case.to("cpu"), d_out.cpu(), rounding)
    got = gradients(case, "torch", d_out)
    assert close(got["w13"], wanted["w13"]) and close(got["w2"], wanted["w2"])


@pytest.mark.parametrize(
    ("quant", "activation", "share"),
    [(None, "silu", 0.02), ("w8a16", "silu", 0.02), ("fp8", "silu", 0.1), ("w8a16", ACTIVATIONS["gpt-oss"], 0.1)],
)
def test_the_comparison_catches_a_wrong_scale_or_a_dropped_token(quant, activation, share):
    case = small(16, quant=quant, activation=activation, bias=True)
    case = case if quant else case.but(options={"lora": make_lora(case.weights, (4, 4))})
    d_out = gradient_for(case)
    expected, found = expected_gradients(case, case.explain("torch"), d_out), gradients(case, "torch", d_out)
    assert_gradients(found, expected)
    d_out[0] = 0
    for name, dropped in gradients(case, "torch", d_out).items():
        for wrong in (dropped, (1 + share) * found[name]):
            with pytest.raises(AssertionError, match="too far"):
                assert_gradients({name: wrong}, expected)


def test_the_comparison_allows_for_terms_that_cancel_in_a_factors_gradient():
    case = small(1)
    (lora, _), x = make_lora(case.weights, (1, None)), nn.functional.normalize(case.hidden.float())
    across = lora.a.float() - lora.a.float() @ x.T @ x  # All that is left of its product with the token is rounding.
    check_gradients(case.but(options={"lora": (LoRA(across, lora.b), None)}), "torch", ["b13"])


def test_the_comparison_allows_for_the_roundings_that_lora_adds(all_backends):
    torch.manual_seed(101)  # Few seeds' roundings add up to more than nine would.
    case = small(2)
    check_gradients(case.but(options={"lora": make_lora(case.weights, (2, 2))}), "triton", ["b2"])


def test_forward_mode_is_refused():
    case = small(quant="fp8").packed()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(case.hidden, torch.ones_like(case.hidden))
        for call in (case.but(hidden=dual).run, lambda: route(dual, 2)):
            with pytest.raises(UnsupportedError, match="forward-mode"):
                call()
        case.run()  # A layer that no tangent reaches still runs.


@pytest.mark.parametrize("quant", [None, "w4a16"])
def test_all_that_a_callable_activation_uses_is_trained(quant):
    slope = torch.ones((), device=DEVICE, requires_grad=True)
    case = small(dtype=torch.float32, quant=quant, activation=lambda x: slope.to(x.device) * nn.functional.silu(x))
    check_gradients(case, "torch")
    for each in (case, trainable(case)[0]):
        out = each.run()
        assert close(torch.autograd.grad(out.sum(), slope)[0], out.detach().double().sum())


@pytest.mark.parametrize("activation", ["silu", torch.tanh])
def test_scales_that_require_grad_are_refused(activation):
    case = small(quant="w4a16", activation=activation).packed()
    case.weights.w2.scales.requires_grad_(), case.hidden.requires_grad_()
    out = case.run()
    with pytest.raises(UnsupportedError, match="packed data or scales"):
        out.sum().backward()


def test_out_may_be_hidden_and_weights_may_come_from_inference_mode():
    with torch.inference_mode():
        case = small(quant="w4a16").packed().but(hidden=None)
    source = normal(4, 64).bfloat16().requires_grad_()
    (wanted,) = torch.autograd.grad(case.but(hidden=source).run().sum(), source)
    case.but(hidden=(hidden := source.clone())).run(out=hidden)
    assert same_bits(torch.autograd.grad(hidden.sum(), source)[0], wanted)


@pytest.mark.parametrize(("name", "kept"), [("torch", []), ("triton", [(9, 2, 64)])])
def test_what_is_kept_for_backward(all_backends, name, kept):
    case, saved = trainable(make_case(9, hidden=96, intermediate=32))[0], []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        case.run(name)
    given = {tensor.data_ptr() for tensor in (case.hidden, *case.topk, *case.weights.tensors())}
    assert [tensor.shape for tensor in saved if tensor.data_ptr() not in given] == kept


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_compiled_backward_pass_has_what_a_forward_backend_did_not_keep(all_backends, tokens):
    torch.compiler.reset()
    case, leaves = trainable(small(tokens))
    out = torch.compile(lambda: case.run("triton"), fullgraph=True, backend=COMPILER)()
    got = torch.autograd.grad(out, list(leaves.values()), d_out := gradient_for(case))
    assert all(map(same_bits, got, gradients(case, "triton", d_out).values()))


@pytest.mark.parametrize("activation", ["silu", torch.tanh])
@pytest.mark.parametrize(("quant", "names"), [(None, None), (None, ["hidden"]), ("w8a16", ["hidden"])])
def test_a_write_between_the_passes_is_noticed(activation, quant, names):
    case, _ = trainable(small(quant=quant, activation=activation).packed(), names)
    out = case.run()
    case.weights.tensors()[-1].detach().zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


def test_inputs_from_inference_mode_may_be_overwritten_between_the_passes():
    case, leaves = trainable(small(), ["w2"])
    with torch.inference_mode():
        reused = {name: getattr(case, name).clone() for name in ("hidden", "scores", "ids")}
    outs = case.but(**reused).run(), case.run()
    with torch.inference_mode():
        for tensor in reused.values():
            tensor.zero_()
    assert same_bits(*(torch.autograd.grad(out.sum(), leaves["w2"])[0] for out in outs))


def test_a_prepared_snapshot_trains_the_biases_that_it_was_given():
    case = small(intermediate=64, bias=True)
    packed = case.weights.quantize("w4a16", group_size=32).map_tensors(lambda _, tensor: tensor.clone())
    case, leaves = trainable(case.but(weights=packed), ["bias13", "bias2"])
    prepared = case.but(weights=case.weights.prepare())
    for _ in range(2):
        got, wanted = (torch.autograd.grad(each.run().sum(), [*leaves.values()]) for each in (prepared, case))
        assert all(map(same_bits, got, wanted))
        leaves["bias13"].detach().neg_()


def test_lora_takes_the_views_of_pefts_factors():
    case, rank = small(dtype=torch.float32), 3
    a, b = normal(rank * 4, 32).requires_grad_(), normal(64, rank * 4).requires_grad_()
    lora = LoRA(a.view(4, rank, 32), b.view(64, rank, 4).permute(2, 0, 1), 0.5)
    merged = case.but(weights=ExpertWeights(case.weights.w13, case.weights.w2 + 0.5 * lora.b @ lora.a))
    got, wanted = (
        torch.autograd.grad(out.square().sum(), (a, b)) for out in (case.run(lora=(None, lora)), merged.run())
    )
    assert all(map(close, got, wanted))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w13, w2: w13, "lora must be a pair"),
        (lambda w13, w2: ((w13.a, w13.b), None), "lora must be a pair"),
        (lambda w13, w2: (w2, w13), r"w13's lora.a must be \[E, rank, inputs\] = \[4, 8, 64\]"),
        (lambda w13, w2: (None, LoRA(w2.a, w2.b[..., 1:])), r"w2's lora.b must be \[E, outputs, rank\]"),
        (lambda w13, w2: (None, LoRA(w2.a[0], w2.b)), "w2's lora.a must be"),
        (lambda w13, w2: (None, LoRA(w2.a, w2.b, None)), "w2's lora.scale"),
    ],
)
def test_wrong_factors(change, message):
    case = small()
    with pytest.raises(InvalidInputError, match=message):
        case.run(lora=change(*make_lora(case.weights, (8, 8))))


def test_a_layer_holds_parameters_through_casts_copies_and_loads():
    layer, hidden = make_layer(), normal(6, 64)
    named = dict(layer.named_parameters())
    assert list(named) == ["w13", "w2", "bias13", "bias2", "router_weight"] and len(list(layer.buffers())) == 1
    optimizer, before = torch.optim.AdamW(layer.parameters(), fused=True), layer(hidden)
    step(layer, layer, hidden)
    optimizer.step()
    assert not torch.equal(layer(hidden), before)

    layer.bfloat16().load_state_dict(make_layer().state_dict())
    torch.func.functional_call(layer, {"w2": 2 * layer.w2}, hidden.bfloat16())
    assert all(parameter is named[name] for name, parameter in layer.named_parameters())
    assert layer.w2.dtype == layer.w2.grad.dtype == torch.bfloat16 and layer.router_weight.dtype == torch.float32

    twin = copy.deepcopy(layer).to("meta")
    twin.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
    assert all(map(same_bits, step(twin, twin, hidden.bfloat16()), step(layer, layer, hidden.bfloat16())))
    assert list(dict(twin.named_parameters())) == list(named)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_runs_fp32_parameters_in_its_dtype(dtype):
    layer, hidden = make_layer(), normal(6, 64).bfloat16()
    narrow = copy.deepcopy(layer)
    narrow.w13, narrow.w2 = (nn.Parameter(matrices.bfloat16()) for matrices in (layer.w13, layer.w2))
    under_autocast = torch.autocast(DEVICE.type, torch.bfloat16)(layer)
    assert under_autocast(hidden.to(dtype)).dtype == dtype
    got, wanted = step(under_autocast, layer, hidden.to(dtype)), step(narrow, narrow, hidden)
    assert all(same_bits(ours, theirs.float()) for ours, theirs in zip(got[1:], wanted[1:], strict=True))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_autocast_leaves_inference_on_fp32_parameters_alone(mode):
    layer, hidden = make_layer(), normal(6, 64)
    with mode():
        assert same_bits(torch.autocast(DEVICE.type)(layer)(hidden), layer(hidden))


@pytest.mark.parametrize("frozen", [False, True])
def test_both_passes_of_a_reentrant_checkpoint_run_in_autocasts_dtype(frozen):
    layer, hidden = make_layer().requires_grad_(not frozen), normal(6, 64).requires_grad_()
    with torch.autocast(DEVICE.type):
        assert same_bits(checkpoint(lambda x: layer(2 * x), hidden, use_reentrant=True), layer(2 * hidden))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(all_backends, reentrant):
    layer, hidden = make_layer(torch.bfloat16), normal(3, 64).bfloat16()
    plain = functools.partial(layer, backend="triton")
    got = step(lambda hidden: checkpoint(plain, hidden, use_reentrant=reentrant), layer, hidden)
    assert all(map(same_bits, got, step(plain, layer, hidden)))


@pytest.mark.parametrize("form", ["plain", "autocast", "lora"])
def test_one_compiled_graph_trains_at_every_token_count(form):
    torch.compiler.reset()
    layer, options = make_layer(), {}
    if form == "lora":
        layer = MoELayer(layer.weights.quantize("w4a16"), layer.weights.router)
        lora = make_lora(layer.weights, (4, 4))[0]
        layer.a, layer.b = nn.Parameter(lora.a), nn.Parameter(lora.b)
        options = {"lora": (LoRA(layer.a, layer.b, 2.0), None)}

    def plain(hidden):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=form == "autocast"):
            return layer(hidden, **options)

    compiled = torch.compile(plain, fullgraph=True, dynamic=True, backend=COMPILER)
    for tokens in (5, 9):
        hidden = normal(tokens, 64)
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            got = step(compiled, layer, hidden)
        assert all(map(close, got, step(plain, layer, hidden)))
