import pytest

from formalera import UsageError
from formalera.targets.calls import bind
from formalera.targets.shapes import parse_signature

SPEC = parse_signature(["x=f32[N]", "w=f32[N]"])


def call(function, *args, spec=False):
    """Calls it as the tracer does, with each parameter's name for its value."""
    signature = parse_signature(args, (), SPEC) if spec else parse_signature(args)
    bound = bind(function, signature, 2 * spec, ())
    return bound.positional(function)(*(parameter.name for parameter in bound.signature.parameters))


def test_arguments_match_by_name_in_any_order():
    assert call(lambda a, b, c=0, d=0, *, e: (a, b, c, d, e), "e=1", "d=1", "b=1", "a=1") == ("a", "b", 0, "d", "e")


def test_a_specs_inputs_fill_the_places_that_are_left():
    assert call(lambda hidden, eps, weight, flag=0: (hidden, eps, weight), "eps=1", spec=True) == ("x", "eps", "w")


def test_variadic_functions():
    assert call(lambda *values, **keywords: (values, keywords), "b=1", "a=1", spec=True) == (("x", "w", "b", "a"), {})
    assert call(lambda a, **keywords: (a, keywords), "b=1", "a=1") == ("a", {"b": "b"})


def test_a_function_that_needs_no_keyword_is_not_wrapped():
    def function(b, a, c=0): ...

    assert bind(function, parse_signature(["a=1", "b=1"]), 0, ()).positional(function) is function


@pytest.mark.parametrize(
    ("function", "args", "spec", "cause"),
    [
        (lambda x, y: 0, ["x=1"], False, "nothing supplies y"),
        (lambda x, w, eps: 0, [], True, "nothing supplies eps"),
        (lambda weight: 0, ["weigth=1"], False, "did you mean 'weight'"),
        (lambda x: 0, [], True, "no place for w"),
        (lambda x, w: 0, ["x=f32[4]"], True, "supplied by the spec"),
        (lambda a=0, b=0, /: 0, ["b=1"], False, "nothing supplies a"),
        (lambda a=0, *rest: 0, ["b=1"], False, "nothing supplies a"),
    ],
)
def test_a_mismatch_is_named(function, args, spec, cause):
    with pytest.raises(UsageError, match=cause):
        call(function, *args, spec=spec)


def test_mutates_takes_the_functions_name_or_the_specs():
    assert bind(lambda hidden, weight: 0, SPEC, 2, ["hidden", "w"]).signature.mutable == {"x", "w"}
    with pytest.raises(UsageError, match="not a tensor input"):
        bind(lambda hidden, weight: 0, SPEC, 2, ["y"])
