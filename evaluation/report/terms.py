"""The page's words for metrics, and what its terms mean."""

import re
from collections.abc import Iterable

# The metrics of speed that tables show, by their columns' titles.
SPEEDS = {
    "Passes": "denoising_steps",
    "Tokens/pass": "tokens_per_forward",
    "Examples/s": "examples_per_second",
    "Tokens/s": "output_tokens_per_second",
    "Latency p50 (ms)": "latency_p50_ms",
    "Latency p99 (ms)": "latency_p99_ms",
}
_TITLES = {
    "bleu": "BLEU",
    "chrf": "chrF",
    "rouge_l": "ROUGE-L",
    "final_number_match": "Final-answer accuracy",
    "count": "Examples",
    "samples": "Samples (k)",
    "text_count": "Examples",
    "exact_mask_accuracy": "All clues kept",
    "partial_mask_accuracy": "Clues kept",
}
_MEANINGS = {
    "Step": "the training step whose weights answered.",
    "Pass": "one forward pass of the network over an answer's canvas, the block of tokens that it "
    "refines together.",
    "Canvas": "a block of tokens that starts as noise, and that the model refines together.",
    "Budget": "the most passes that a sampler may spend on a canvas.",
    "Threshold": "how likely a token must be for the sampler to reveal it.",
    "Seed": "the number that fixes a run's first weights, its order of data and its noise.",
    "Held-out": "records that the run did not train on.",
    "Rollout": "training on the model's own passes, one after another. Its later passes are easier "
    "than its first.",
    "Masked": "a position of the canvas that has no token yet.",
    "Tokens/s": "answer tokens a second, over all requests together. No prompt or padding counts.",
    "Layout": "whether the model was told the task's structure: for Sudoku its rows, columns, "
    "boxes and clues. With one, the task is easier.",
    "Logits": "whether the model chose among all tokens, or just those that an answer can have.",
    "AUP": "accuracy under parallelism, the area under the curve of accuracy against tokens per "
    "pass. Points that lose accuracy count for less, and beyond 5 points for nothing.",
    "Latency": "the time from a request's arrival to the end of its answer.",
    "TTFT": "time to first token, from a request's arrival. A diffusion model's first tokens come "
    "when its first canvas is done.",
    "TPOT": "the time for each answer token after the first.",
    "p50": "the median.",
    "p90": "the value that 90% of requests stay within.",
    "p99": "the value that 99% of requests stay within. Of fewer than 100, it is nearly the worst.",
    "Concurrency": "how many requests are in the engine at once; a new one arrives as one ends.",
    "Goodput": "requests a second that meet both latency limits.",
    "Right goodput": "the same, counting only right answers.",
    "Time a token": "a request's latency ÷ its answer's tokens.",
    "Saturation": "the lowest concurrency that no higher one beats by 5% in tokens/s.",
    "SLO": "service-level objective: here, that p99 TTFT is within the limit.",
    "fp8": "weights in 8-bit floats.",
    "int8": "weights in 8-bit integers.",
    "chunked prefill": "prompts are encoded a quarter at a time, with denoising in between.",
    "Cell accuracy": "blanks filled rightly ÷ all cells, so even a perfect model is far from 100%.",
    "Blank accuracy": "blanks filled rightly ÷ blanks.",
    "Clues kept": "as a share of the clues; all clues kept is a share of the puzzles.",
    "Valid": "the grid obeys the rules and the clues, as Sudoku's accuracy asks.",
    "Unparsed": "answers with too few digits for a grid. They count as wrong.",
    "Easy": "40 clues or more.",
    "Medium": "30 to 39 clues.",
    "Hard": "29 clues or fewer.",
    "Exact match": "the text equals a reference, apart from white space at its ends.",
    "Final-answer accuracy": "its final answer is mathematically equal to a reference's.",
    "Unfinished": "answers that hit the length limit. They earn no final-answer match.",
    "Trained on": "examples whose prompt, or a symmetry of it, is in the run's training set.",
    "Nats per byte": "the negative log-likelihood of the text ÷ its bytes. Lower is better. It is "
    "the encoder's exact figure, unless it is named a bound.",
    "Bound": "the denoiser's figure is at most this, up to the standard error.",
    "stderr": "the standard error.",
    "Token perplexity": "e to the power of the nats for each token. It depends on the tokenizer.",
    "Tokens per forward": "answer tokens ÷ the passes that made them.",
    "BLEU": "shared runs of words with the references, from 0 to 100.",
    "chrF": "shared runs of characters with the references, from 0 to 100.",
    "ROUGE-L": "the longest sequence of words shared with a reference, from 0 to 100.",
    "pass@k": "the chance that one of k samples is right. It takes the reference to pick that "
    "one, so it is no score of the model alone.",
    "Majority accuracy": "the commonest of an example's samples is right.",
    "Distinct answers": "how many different samples an example has, on average.",
}
_PATTERNS = {term: re.compile(rf"\b{re.escape(term)}(e?s)?\b(?!@)", re.I) for term in _MEANINGS}


def title(metric: str) -> str:
    """`sudoku_blank_accuracy_easy` gives "Blank accuracy, easy"."""
    name, level = split_level(metric)
    name = name.removeprefix("sudoku_")
    if name.startswith("pass_at_"):
        return name.replace("_at_", "@")
    words = (
        _TITLES.get(name) or re.sub(r"_(?=\d+_numbers)", ", ", name).replace("_", " ").capitalize()
    )
    return f"{words}, {level}" if level else words


def split_level(metric: str) -> tuple[str, str]:
    """Sudoku's metrics come again for each level of difficulty."""
    found = re.fullmatch(r"(sudoku_.+)_(easy|medium|hard)", metric)
    return (found[1], found[2]) if found else (metric, "")


def found_in(headings: Iterable[str]) -> dict[str, str]:
    """Returns the terms that some texts use, with their meanings."""
    text = "\n".join(headings).replace("_", " ")
    return {term: _MEANINGS[term] for term, pattern in _PATTERNS.items() if pattern.search(text)}
