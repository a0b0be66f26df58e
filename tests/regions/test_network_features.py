"""Region features, invasive areas and map refinement, from probability maps that are painted by hand."""

import numpy as np
import pytest
import shapely

from gpudcis.kernels.device import CPU
from gpudcis.models.classifiers import PairwiseClassifier, RegionModel
from gpudcis.models.network import NetworkClass
from gpudcis.regions.invasion import compute_invasion_evidence
from gpudcis.regions.network_features import NETWORK_FEATURE_NAMES, compute_network_features, find_unusual_regions
from gpudcis.regions.scoring import RegionScorer
from gpudcis.tissue.refinement import refine_block
from gpudcis.tissue.tissue_map import TissueClass, TissueMap
from gpudcis.utils.geometry import Box

SIDE_UM = 3200


def create_disk(x, y, radius):
    return shapely.Point(x, y).buffer(radius)


def paint_tissue(*shapes):
    """Return stroma with each (geometry, class name) painted over it in turn."""
    y, x = (np.indices((SIDE_UM // 16,) * 2) + 0.5) * 16
    classes = np.zeros(x.shape, int)
    for geometry, name in shapes:
        classes[shapely.contains_xy(geometry, x, y)] = NetworkClass[name]
    probabilities = (np.arange(len(NetworkClass))[:, None, None] == classes) * np.uint8(255)
    class_map = np.full((SIDE_UM // 4,) * 2, TissueClass.STROMA, np.uint8)
    return TissueMap(class_map, 4.0, np.empty((0, 2)), None, None, probabilities)


def compute_features(tissue, outlines):
    return compute_network_features(tissue, outlines, compute_invasion_evidence(tissue))


def create_classifier(feature_name, weight):
    arrays = {"centre": 0, "scale": 1, "low": -9, "high": 9, "ridge_weights": weight, "ridge_bias": 0}
    arrays |= {"vote_weights": 1, "vote_bias": 0, "columns": NETWORK_FEATURE_NAMES.index(feature_name)}
    return PairwiseClassifier({name: np.array([value]) for name, value in arrays.items()})


MODEL = RegionModel(
    {
        "dcis-benign": create_classifier("network.carcinoma_log_odds", 1),
        "invasive-benign": create_classifier("invasion.peak_log_odds", 4),
        "invasive-dcis": create_classifier("border.in_situ_log_odds", -1),
    }
)


def score_regions(tissue, ducts):
    """Return the outlines that `MODEL` flags as DCIS, as invasive, and not at all."""
    thresholds = 0.5, 0.5
    scorer = RegionScorer(MODEL, NETWORK_FEATURE_NAMES, thresholds)
    regions = scorer.score_regions(CPU, tissue, (SIDE_UM, SIDE_UM), ducts, compute_features(tissue, ducts))
    is_dcis, is_invasive = (regions.scores >= thresholds).T
    assert shapely.union_all(regions.outlines_um).area == pytest.approx(shapely.area(regions.outlines_um).sum())
    return [list(regions.outlines_um[mask]) for mask in (is_dcis, is_invasive, ~is_dcis & ~is_invasive)]


def test_features_match_painted_geometry():
    duct = create_disk(1600, 1600, 200)
    tissue = paint_tissue(
        (shapely.box(1600, 0, SIDE_UM, SIDE_UM), "BENIGN"), (duct, "DCIS"), (duct.buffer(-100), "NECROSIS")
    )
    actual = dict(zip(NETWORK_FEATURE_NAMES, compute_features(tissue, [duct])[0], strict=True))
    assert actual["network.necrosis_share"] == pytest.approx(0.25, abs=0.03)
    assert np.exp(actual["network.log_dcis_area"]) == pytest.approx(0.75 * duct.area, rel=0.1)
    assert actual["neighbours.benign_share"] == pytest.approx(0.5, abs=0.02)
    assert actual["neighbours.dcis_share"] == 0
    assert actual["outline.solidity"] == pytest.approx(1)


def test_region_that_fills_image_has_border_features_but_no_neighbours():
    image = shapely.box(0, 0, SIDE_UM, SIDE_UM)
    is_missing = np.isnan(compute_features(paint_tissue((image, "DCIS")), [image])[0])
    assert list(is_missing) == [name.startswith("neighbours.") for name in NETWORK_FEATURE_NAMES]


def test_notch_in_region_that_fills_image_barely_changes_its_border_features():
    image, notch = shapely.box(0, 0, SIDE_UM, SIDE_UM), create_disk(0, 1600, 30)
    tissue = paint_tissue((image, "INVASIVE"), (notch.buffer(100), "DCIS"))
    column = NETWORK_FEATURE_NAMES.index("border.in_situ_log_odds")
    whole, notched = (compute_features(tissue, [outline])[0, column] for outline in (image, image - notch))
    assert notched == pytest.approx(whole, abs=0.5)


def test_invasive_area_absorbs_nests_and_keeps_dcis_inside_it():
    tumour, dcis, lobule = create_disk(1300, 1300, 1000), create_disk(1300, 1300, 220), create_disk(2800, 2800, 200)
    nests = [create_disk(700, 1300, 70), create_disk(1900, 1300, 90)]
    tissue = paint_tissue((tumour, "INVASIVE"), (dcis.buffer(60), "STROMA"), (dcis, "DCIS"), (lobule, "BENIGN"))
    flagged, (area,), unflagged = score_regions(tissue, [dcis, lobule, *nests])
    assert (flagged, unflagged) == ([dcis], [lobule])
    assert area.intersection(tumour - dcis).area / area.union(tumour - dcis).area > 0.8
    assert all(map(area.contains, nests))


def test_size_of_surrounding_tumour_lowers_dcis_score():
    duct = create_disk(1600, 1600, 220)
    tissue = paint_tissue((duct.buffer(1300), "INVASIVE"), (duct.buffer(60), "STROMA"), (duct, "DCIS"))
    scorer = RegionScorer(MODEL, NETWORK_FEATURE_NAMES, (0.01, 0.5))
    features = compute_features(tissue, [duct])
    regions = scorer.score_regions(CPU, tissue, (SIDE_UM, SIDE_UM), [duct], features)
    before, after = scorer.model.predict_scores(CPU, features)[0], regions.scores[0]
    assert (after[1] / after[0]) / (before[1] / before[0]) == pytest.approx(
        1 + regions.outlines_um[1].area / 3e6, rel=0.05
    )


def test_invasive_area_needs_no_duct_and_ignores_excluded_tissue():
    tissue = paint_tissue((create_disk(1600, 1600, 700), "INVASIVE"))
    assert list(map(len, score_regions(tissue, []))) == [0, 1, 0]
    tissue.class_map[:] = TissueClass.OUT_OF_FOCUS
    assert score_regions(tissue, []) == [[], [], []]


def test_large_dcis_and_small_suspicious_focus_give_no_invasive_flag():
    dcis, focus = create_disk(1000, 1000, 600), create_disk(2600, 2600, 70)
    assert score_regions(paint_tissue((dcis, "DCIS"), (focus, "INVASIVE")), [dcis, focus]) == [[dcis], [], [focus]]


@pytest.mark.parametrize("surroundings", ["BENIGN", "CAUTERY"])
def test_surroundings_lower_evidence_of_invasion(surroundings):
    focus = create_disk(1600, 1600, 200), "INVASIVE"
    alone, surrounded = (
        compute_invasion_evidence(paint_tissue((create_disk(1600, 1600, 1500), name), focus)).fractions.max()
        for name in ("STROMA", surroundings)
    )
    assert surrounded < alone / 2


def test_region_with_much_artifact_is_unusual():
    regions = [create_disk(800, 800, 200), create_disk(2400, 800, 200)]
    tissue = paint_tissue(*((region, "BENIGN") for region in regions), (shapely.box(2400, 0, 3000, 1600), "CAUTERY"))
    assert list(find_unusual_regions(compute_features(tissue, regions), NETWORK_FEATURE_NAMES)) == [False, True]


def test_refinement_removes_false_epithelium_and_adds_missed_dcis():
    names = "BLOOD", "CAUTERY", "BENIGN", "DCIS"
    disks = {name: create_disk(400 + 800 * index, 1600, 300) for index, name in enumerate(names)}
    fold = shapely.box(2792, 0, 2824, SIDE_UM)
    tissue, core = paint_tissue(*((disk, name) for name, disk in disks.items()), (fold, "FOLD")), Box(6, 6, 798, 798)
    class_map = tissue.class_map[6:798, 6:798].copy()
    class_map[:, :590] = TissueClass.EPITHELIUM
    points = (np.argwhere(class_map[::3, ::3] == TissueClass.EPITHELIUM)[:, ::-1] * 3 + 7.5).astype(np.float32) * 4
    refined = refine_block(core, class_map, points, tissue.probabilities[:, 1:, 1:], 4.0)
    expected = TissueClass.STROMA, TissueClass.CAUTERY, TissueClass.EPITHELIUM, TissueClass.EPITHELIUM
    assert tuple(refined.class_map[394, 74::200]) == expected
    assert refined.class_map[100, 696] == TissueClass.FOLD != refined.class_map[394, 696]
    counts = [shapely.contains_xy(disk, refined.epithelium_um).sum() for disk in disks.values()]
    assert counts == pytest.approx([0, 0, disks["BENIGN"].area / 144, disks["DCIS"].area / 144], rel=0.1)
