"""How the built-in loop looks at the model between steps: held-out losses and sample replies."""

from pulse_train.launch.signals import StopMonitor, StopReason
from pulse_train.reporting.reporter import NullReporter
from pulse_train.results import Score
from pulse_train.trainer.rank_trainer import RankTrainer
from pulse_train.training.sample_replies import SampleReplies
from pulse_train.training.sources import ExampleSource


class Validation:
    """Scores the validation and test sets, and reports the results."""

    def __init__(
        self,
        trainer: RankTrainer,
        source: ExampleSource,
        replies: SampleReplies | None,
        reporter: NullReporter,
        monitor: StopMonitor,
    ) -> None:
        self._trainer, self._source, self._replies = trainer, source, replies
        self._reporter, self._monitor, self._progress = reporter, monitor, trainer.progress

    @property
    def due(self) -> bool:
        interval = self._trainer.config.validation.eval_interval
        return interval > 0 and self._progress.iteration % interval == 0

    def before_training(self) -> None:
        iteration = self._progress.iteration
        if iteration == 0 and self._source.validates_first:
            self.validate()
        # A resumed run may have paused before it had the replies of this step.
        if iteration < self._source.total_steps and (iteration == 0 or self.due):
            self.sample_replies()

    def validate(self) -> None:
        """Score the validation sets, once for each step. The first set chooses the best step."""
        progress = self._progress
        if progress.validated == progress.iteration:
            return
        scores = self._score("validation", progress.iteration)
        if scores:
            progress.record_validation(scores[0].loss, scores)

    def sample_replies(self) -> list[StopReason]:
        """Answer the sample prompts. If a request to stop cuts that short, return its reasons."""
        if self._replies is None:
            return []
        return self._replies.report(self._reporter, self._monitor)

    def test(self, iteration: int) -> None:
        """Score the test sets with the loaded weights, which are those of step `iteration`."""
        self._score("test", iteration)

    def _score(self, split: str, iteration: int) -> list[Score]:
        scores = []
        for name, batches in self._source.held_out(split):
            score = self._trainer.score(name, batches)
            if score is not None:
                self._reporter.score(split, iteration, score)
                scores.append(score)
        return scores
