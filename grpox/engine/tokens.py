"""The engine for language models: a scheduler on the host, and a paged cache on the devices."""

import dataclasses
from collections.abc import Iterable, Iterator

import jax

from grpox.core.errors import require
from grpox.engine.interface import Request, Result
from grpox.engine.rows import Row, StopRules
from grpox.engine.runner import ModelRunner
from grpox.engine.scheduler import Counts, Scheduler
from grpox.engine.sizes import Demand, Sizes, choose_sizes
from grpox.models.sampling_layout import SamplingWeights, sampling_weights, split_in_place
from grpox.models.weight_table import Weights
from grpox.policies.policy import LanguagePolicy
from grpox.runtime import hosts


class TokenEngine:
    """A `PausableEngine` with continuous batching and a prefix cache.

    Its shapes follow from `demand`, and grow if a request is longer than that allows. They start
    afresh at each `load`, so a step's arithmetic never depends on the steps before it.
    """

    def __init__(self, policy: LanguagePolicy, demand: Demand) -> None:
        self._policy, self._demand = policy, demand
        self._compiled: set[Sizes] = set()
        self._weights: SamplingWeights = {}
        self._version = 0
        self._is_paused = False
        self.counts = Counts()
        self.release()

    def load(self, weights: Weights, version: int) -> None:
        self.release()
        decoder, mesh = self._policy.decoder, self._policy.mesh
        in_place, to_copy = split_in_place(mesh, weights, self._policy.samples_in_place)
        self._weights = sampling_weights(decoder, mesh, to_copy) | in_place
        jax.block_until_ready(self._weights)  # Or the work would hide behind compiling.
        self._version, self.counts = version, Counts()
        if self._policy.route_log:
            self._policy.route_log.clear()

    def submit(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._check_context(request)
            self._submitted.append(Row(request))
            self._keeps_cache |= request.keep_cache

    def results(self) -> Iterator[Result]:
        while self._submitted or (self._scheduler and self._scheduler.has_work):
            if self._is_paused:
                for row in self._take_all():
                    yield row.result(self._version)
                break
            hosts.stop_point()
            scheduler = self._schedule_submitted()
            scheduler.advance()
            for row in scheduler.take_done():
                yield row.result(self._version)
            del scheduler  # It holds a cache, which a longer request may have to replace.
        self._is_paused = False
        if not self._keeps_cache:
            self.drop_cache()

    def pause(self) -> None:
        self._is_paused = True

    def metrics(self) -> dict[str, float]:
        counts = self.counts
        metrics = {"sampling/decode_steps": float(counts.prefill_passes + counts.decode_passes)}
        if counts.prefix_tokens:
            metrics["sampling/cached_share"] = counts.cached_prefix_tokens / counts.prefix_tokens
        return metrics

    def drop_cache(self) -> None:
        self._scheduler: Scheduler | None = None
        self._row_tokens = 0
        self._keeps_cache = False

    def release(self) -> None:
        self.drop_cache()
        self._weights = {}
        self._submitted: list[Row] = []
        self._is_paused = False

    def sizes_for(self, row_tokens: int) -> Sizes:
        """The shapes for rows of up to so many tokens. Doubling keeps the programs few."""
        policy, demand = self._policy, self._demand
        while demand.prompt_tokens + demand.new_tokens < row_tokens:
            demand = dataclasses.replace(
                demand, prompt_tokens=2 * demand.prompt_tokens + demand.new_tokens
            )
        return choose_sizes(policy, demand)

    def _take_all(self) -> list[Row]:
        """Takes every row that has not been yielded, whether it has started or not."""
        rows, self._submitted = self._submitted, []
        if self._scheduler:
            rows += self._scheduler.take_done() + self._scheduler.take_all()
        return rows

    def _schedule_submitted(self) -> Scheduler:
        """Hands the new rows to the scheduler, or to a larger one if they would not fit in it."""
        rows, self._submitted = self._submitted, []
        longest = max((row.end for row in rows), default=0)
        if self._scheduler is None or longest > self._row_tokens:
            if self._scheduler:
                rows += self._scheduler.take_all()
            self._scheduler = None  # Frees its cache first.
            sizes = self.sizes_for(longest)
            self._scheduler = self._new_scheduler(sizes)
            self._row_tokens = sizes.pages_per_row * sizes.page_tokens
        for row in rows:
            self._scheduler.add(row)
        return self._scheduler

    def _new_scheduler(self, sizes: Sizes) -> Scheduler:
        runner = ModelRunner(self._policy, sizes, self._weights)
        if sizes not in self._compiled:
            runner.compile()
            self._compiled.add(sizes)
        stop_rules = StopRules(self._policy.stop_ids, self._policy.text)
        return Scheduler(sizes, runner, stop_rules, self.counts)

    def _check_context(self, request: Request) -> None:
        """The data's prompts were checked at start-up, but a method may write longer ones."""
        length, limit = len(request.prompt), request.sampling.max_new_tokens
        context = self._policy.decoder.arch.context
        require(
            length <= self._policy.longest_prompt or length + limit <= context,
            f"With the text that the method adds, a prompt has {length} tokens. That and {limit} "
            f"new ones exceed the model's context of {context}. Lower sampler.max_new_tokens or "
            "data.max_prompt_tokens, or have the method add less.",
        )
