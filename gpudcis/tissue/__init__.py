"""Stage 1: from a slide to a map of its tissue classes."""

from shapely import Geometry

from gpudcis.config import Settings
from gpudcis.models.classifiers import TissueModel
from gpudcis.slides.slide import Slide
from gpudcis.tissue.overview import Overview, read_overview
from gpudcis.tissue.quality.exclusion import add_margin_ink, exclude_blurred, exclude_unread
from gpudcis.tissue.segmentation import segment_tissue
from gpudcis.tissue.stain import measure_stain
from gpudcis.tissue.superpixels import SuperpixelExtractor
from gpudcis.tissue.tissue_map import TissueMap
from gpudcis.utils.progress import FractionCallback
from gpudcis.utils.thread_pool import ThreadPool


def find_tissue(
    slide: Slide,
    model: TissueModel,
    settings: Settings,
    pool: ThreadPool,
    progress: FractionCallback,
    overview: Overview | None = None,
    area_um: Geometry | None = None,
) -> tuple[TissueMap, Overview]:
    """Return the tissue map, with artifacts excluded, and the overview, which is read here if `overview` is None.

    A slide of any quality gets a map; `quality.checks` decides whether it fails. Later stages read `overview.slide`.
    With `area_um`, only the blocks that overlap it are mapped.
    """
    analysis = settings.analysis
    overview = overview or read_overview(slide, analysis.map_mpp, pool)
    slide, screening = overview.slide, overview.screening
    extractor = SuperpixelExtractor(slide, measure_stain(slide, overview, analysis, pool), analysis)
    tissue, detail = segment_tissue(extractor, overview, model, pool, progress, area_um)
    tissue = add_margin_ink(exclude_blurred(tissue, detail * screening.paleness, pool), screening, pool)
    return exclude_unread(tissue, slide, screening, pool), overview
