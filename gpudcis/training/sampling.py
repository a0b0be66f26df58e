"""Cached feature extraction from a manifest's slides and their augmented copies."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gpudcis.config import Settings
from gpudcis.errors import InputError, SlideError
from gpudcis.kernels.device import Device
from gpudcis.manifest import ManifestEntry
from gpudcis.models.bundle import compute_content_hash
from gpudcis.slides import open_slide
from gpudcis.training.augmentation import IDENTITY, Augmentation, AugmentedSlide, sample_augmentation
from gpudcis.training.cache import Arrays, FeatureCache, compute_code_digest
from gpudcis.utils.progress import ProgressCallback
from gpudcis.utils.thread_pool import ThreadPool

type Extractor = Callable[[ManifestEntry, AugmentedSlide], Arrays]
type AugmentationFactory = Callable[[int], list[Augmentation]]
"""Returns one slide's augmentations from a seed that is derived from the slide's content."""


class SlideSample(NamedTuple):
    """The arrays extracted from one slide under one augmentation."""

    entry: ManifestEntry
    slide_digest: str
    is_augmented: bool
    cache_key: str
    arrays: Arrays


@dataclass(frozen=True)
class Sampler:
    """The settings and resources of one training run."""

    settings: Settings
    device: Device
    thread_count: int
    report_progress: ProgressCallback

    @property
    def cache(self) -> FeatureCache:
        return FeatureCache(self.settings.training.cache)

    def collect_samples(
        self,
        entries: Sequence[ManifestEntry],
        extract_arrays: Extractor,
        extractor_key: object,
        create_augmentations: AugmentationFactory | None = None,
    ) -> list[SlideSample]:
        """Apply `extract_arrays` to each augmentation of each slide, in order, through the cache.

        `extractor_key` identifies the extractor and its model in the cache key. Raises `InputError` if a slide cannot
        be read completely.
        """
        cache, settings = self.cache, self.settings
        # The device and the library versions in the code digest determine the decoder that `auto` selects.
        shared_key = [extractor_key, compute_code_digest(), self.device.name, settings.training.seed]
        shared_key.append(settings.model_dump(include={"analysis", "reading", "quality", "labels"}))

        def sample_slide(entry: ManifestEntry) -> list[SlideSample]:
            try:
                slide_digest = cache.get_slide_digest(entry.slide)
                label_digests = [
                    path and compute_content_hash(path.read_bytes()) for path in (entry.mask, entry.annotations)
                ]
            except OSError as error:
                raise InputError(f"{error.filename or entry.slide}: {error.strerror}") from error
            samples = []
            for augmentation in (create_augmentations or self._sample_augmentations)(zlib.crc32(slide_digest.encode())):
                key = cache.compute_key(
                    shared_key, slide_digest, entry.mpp, entry.label, label_digests, augmentation.name
                )
                arrays = cache.get_or_compute(
                    key, partial(self._extract_from_slide, entry, augmentation, extract_arrays)
                )
                samples.append(SlideSample(entry, slide_digest, augmentation is not IDENTITY, key, arrays))
            return samples

        all_samples: list[SlideSample] = []
        for slide_count, samples in enumerate(ThreadPool(self.thread_count).map(sample_slide, entries), 1):
            all_samples += samples
            self.report_progress("features", slide_count / len(entries))
        return all_samples

    def _sample_augmentations(self, slide_seed: int) -> list[Augmentation]:
        training = self.settings.training
        seeds = (slide_seed + (training.seed << 40) + (index << 32) for index in range(training.augmented_copies))
        return [IDENTITY, *map(sample_augmentation, seeds)]

    def _extract_from_slide(
        self, entry: ManifestEntry, augmentation: Augmentation, extract_arrays: Extractor
    ) -> Arrays:
        try:
            with open_slide(entry.slide, mpp=entry.mpp, device=self.device, settings=self.settings.reading) as slide:
                arrays = extract_arrays(entry, AugmentedSlide(slide, augmentation, self.settings.analysis.map_mpp))
                if slide.unread_boxes:
                    raise SlideError(f"{entry.slide}: {len(slide.unread_boxes)} tile(s) cannot be decoded")
                return arrays
        except SlideError as error:
            raise InputError(f"{error}; repair the slide or remove it from the manifest") from error
