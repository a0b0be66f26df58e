"""What reviewers decided: the store, the state that its events add up to, and the labels for training."""

from gpudcis.reviews.dataset import ReviewedSlide, read_reviewed_slides
from gpudcis.reviews.events import DecisionLabel, ReviewEvent
from gpudcis.reviews.state import Decision, SlideReview, replay_events
from gpudcis.reviews.store import ReviewStore

__all__ = [
    "Decision",
    "DecisionLabel",
    "ReviewEvent",
    "ReviewStore",
    "ReviewedSlide",
    "SlideReview",
    "read_reviewed_slides",
    "replay_events",
]
