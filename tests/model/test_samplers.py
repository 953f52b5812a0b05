import jax
import jax.numpy as jnp
import numpy as np
import pytest

from diffcanvas import model
from diffcanvas.model.samplers import Belief, View

MASK = 4


def view(canvas, *, step=0, entropy=None, probs=None, tokens=None, sample=None, **fields):
    size = len(canvas)
    belief = Belief(
        sample=jnp.full(size, 7) if sample is None else sample,
        entropy=jnp.array(entropy or [1.0] * size),
        top_tokens=jnp.array(tokens or [[8, 9, 10, 11]] * size),
        top_probs=jnp.array(probs or [[1.0, 0.0]] * size),
        expected=None,
    )
    defaults = {
        "free": jnp.ones(size, bool),
        "doubt": -9.0,
        "state": (),
        "noise": jnp.full(size, MASK),
    }
    defaults |= {"alphabet": 5, "key": jax.random.key(0)}
    return View(step=jnp.int32(step), canvas=jnp.array(canvas), belief=belief, **defaults | fields)


def test_entropy_bound_accepts_while_the_earlier_entropies_sum_to_the_bound():
    move = model.EntropyBound().move(
        view([5] * 5, entropy=[0.5, 0.03, 0.9, 0.06, 0.2]), jnp.full(5, -1)
    )
    assert move.canvas.tolist() == [MASK, 7, MASK, 7, 7]  # Before 0.2 come 0.09; before 0.5, 0.29.


@pytest.mark.parametrize(
    ("entropy", "before", "done"), [(0.004, 8, True), (0.006, 8, False), (0.004, 9, False)]
)
def test_entropy_bound_commits_the_argmax_when_it_is_stable_and_calm(entropy, before, done):
    move = model.EntropyBound().move(view([5, 5], entropy=[entropy] * 2), jnp.array([8, before]))
    assert (bool(move.done), move.answer.tolist()) == (done, [8, 8])


def test_the_temperature_falls_as_in_transformers():
    temperatures = [model.EntropyBound().temperature_at(step) for step in (0, 24, 47)]
    assert temperatures == pytest.approx([0.8, 0.6, 0.4 + 0.4 / 48])


@pytest.mark.parametrize(("step", "sampled"), [(0, 1), (3, 1), (3, 2), (7, 1)])
def test_ddim_moves_tokens_as_hackable_diffusion_does(step, sampled):
    from hackable_diffusion.lib.corruption import discrete, schedules
    from hackable_diffusion.lib.sampling import base, discrete_step_sampler

    size, key = 20_000, jax.random.key(1)
    process = discrete.CategoricalProcess.uniform_process(schedules.LinearDiscreteSchedule(), 5)
    now, then = (
        base.StepInfo(step=jnp.int32(i), time=jnp.array([1 - i / 8]), rng=key)
        for i in (step, step + 1)
    )
    logits = jnp.broadcast_to(99 * jax.nn.one_hot(sampled, 5), (1, size, 5))
    current = base.DiffusionStep(
        xt=jnp.full((1, size, 1), 2), step_info=now, aux={"logits": logits}
    )
    stepper = discrete_step_sampler.DiscreteDDIMStep(corruption_process=process)
    theirs = stepper.update({"logits": logits}, current, then).xt.ravel()

    noise = jax.random.randint(key, (size,), 0, 5)
    seen = view(np.full(size, 2), step=step, sample=jnp.full(size, sampled), noise=noise)
    ours = model.DDIM(steps=8).move(seen, ()).canvas
    np.testing.assert_allclose(
        *(np.bincount(x, minlength=5) / size for x in (ours, theirs)), atol=0.015
    )


@pytest.mark.parametrize(("steps", "canvas"), [(64, [6, MASK, 8, MASK]), (2, [6, MASK, 8, 8])])
def test_margin_reveals_the_widest_gaps_and_enough_to_end_in_time(steps, canvas):
    probs = [[1.0, 0.0], [0.55, 0.45], [0.8, 0.1], [0.5, 0.1]]
    assert (
        model.Margin(steps=steps).move(view([6, MASK, MASK, MASK], probs=probs), ()).canvas.tolist()
        == canvas
    )


def searched(search, doubts):
    """The canvas and state after each pass of a model that counts its passes in its state."""
    probs = [[0.9, 0.1, 0, 0], [0.55, 0.45, 0, 0], [0.4, 0.3, 0.3, 0]]
    canvas, state = jnp.full(3, MASK), jnp.float32(0)
    frontier, history = search.start(canvas, state), []
    for doubt in doubts:
        seen = view(canvas, probs=probs, doubt=doubt, state=state + 1)
        canvas, _, _, frontier, state = search.move(seen, frontier)
        history.append((canvas.tolist(), int(state)))
    return history


def test_search_backs_up_with_the_saved_state_and_returns_to_what_it_doubted_least():
    assert searched(model.Search(jitter=0.0), [-9.0, 3.0, 9.0, 9.0]) == [
        ([MASK, 8, MASK], 1),  # The most even position, and its likelier token.
        ([MASK, 9, MASK], 1),
        ([8, 8, MASK], 2),
        ([9, 8, MASK], 2),
    ]


def test_search_starts_again_when_an_evicted_node_would_be_next():
    assert searched(model.Search(jitter=0.0, width=1), [-9.0, 9.0, -9.0]) == [
        ([MASK, 8, MASK], 1),
        ([MASK, MASK, MASK], 0),
        ([MASK, 8, MASK], 1),
    ]


def test_search_tries_every_canvas_once_before_it_starts_again():
    *tried, last = searched(model.Search(jitter=0.0), [0.0] * 19)
    assert len({tuple(canvas) for canvas, _ in tried}) == 2 + 2 * 2 + 2 * 2 * 3
    assert last == ([MASK] * 3, 0)


@pytest.mark.parametrize(
    ("doubt", "verifier", "done"),
    [(-9.0, None, True), (-1.0, None, False), (-9.0, lambda x: x[0] != 8, False)],
)
def test_search_stops_on_the_model_s_word_unless_it_has_a_verifier(doubt, verifier, done):
    search, canvas = model.Search(verifier=verifier), jnp.full(2, MASK)
    seen = view(canvas, probs=[[0.99, 0.01, 0, 0]] * 2, doubt=doubt)
    assert bool(search.move(seen, search.start(canvas, ())).done) == done


def test_search_reveals_what_is_sure_as_one_guess_and_can_take_it_back():
    search, canvas = model.Search(reveal=0.9, jitter=0.0), jnp.full(3, MASK)
    probs = [[0.99, 0.01, 0, 0], [0.5, 0.5, 0, 0], [0.95, 0.05, 0, 0]]
    first = search.move(view(canvas, probs=probs), search.start(canvas, ()))
    second = search.move(view(first.canvas, probs=probs, doubt=9.0), first.memory)
    assert (first.canvas.tolist(), second.canvas.tolist()) == ([8, MASK, 8], [MASK, MASK, 9])


@pytest.mark.parametrize(("canvas", "done"), [([8, MASK], False), ([8, 8], True)])
def test_search_that_reveals_is_done_only_once_the_model_has_seen_a_full_canvas(canvas, done):
    search, seen = model.Search(reveal=0.9), view(canvas, probs=[[1.0, 0, 0, 0]] * 2)
    assert bool(search.move(seen, search.start(seen.canvas, ())).done) == done


def test_search_keeps_the_answer_that_was_least_doubted():
    search, probs = model.Search(), [[1.0, 0, 0, 0]]
    memory = search.start(jnp.array([MASK]), ())
    for token, doubt in ((5, 2.0), (6, -1.0), (7, 0.0)):
        _, answer, done, memory, _ = search.move(view([token], probs=probs, doubt=doubt), memory)
    assert (answer.tolist(), bool(done)) == ([6], False)


@pytest.mark.parametrize(("doubt", "expected"), [(4.0, [8, 8, 8]), (6.0, [MASK] * 3)])
def test_search_starts_again_when_a_wrong_reveal_is_far_likelier_than_any_child(doubt, expected):
    search, canvas = model.Search(reveal=0.9, jitter=0.0), jnp.full(3, MASK)
    probs = [[1.0, 0, 0, 0], [1.0, 0, 0, 0], [0.6, 0.4, 0, 0]]
    first = search.move(view(canvas, probs=probs), search.start(canvas, ()))
    second = search.move(view(first.canvas, probs=probs, doubt=doubt), first.memory)
    assert second.canvas.tolist() == expected  # The floor is a probability of 0.01.


def test_each_restart_lets_the_search_go_on_through_more_doubt():
    search, canvas = model.Search(reveal=0.9, jitter=0.0), jnp.full(3, MASK)
    memory, masks = search.start(canvas, ()), []
    for _ in range(6):  # Even the root is doubted, and that must not stop it.
        seen = view(canvas, probs=[[1.0, 0, 0, 0]] * 2 + [[0.6, 0.4, 0, 0]], doubt=5.5)
        canvas, _, _, memory, _ = search.move(seen, memory)
        masks.append(int((canvas == MASK).sum()))
    assert masks == [1, 3, 1, 3, 1, 0]


def test_a_cautious_search_reveals_less_after_a_restart():
    search, canvas = model.Search(reveal=0.9, caution=50.0, jitter=0.0), jnp.full(2, MASK)
    first = search.start(canvas, ())
    restarted = search.move(view([5, 5], probs=[[1.0, 0, 0, 0]] * 2, doubt=9.0), first).memory
    seen = view(canvas, probs=[[0.91, 0.09, 0, 0]] * 2)
    assert [search.move(seen, memory).canvas.tolist() for memory in (first, restarted)] == [
        [8, 8],
        [8, MASK],
    ]
