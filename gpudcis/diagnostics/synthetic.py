"""Synthetic H&E breast tissue, for the demo and for tests. No model is trained on it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
import tifffile
from shapely import Polygon

MPP = 0.5
"""All lengths below are in pixels of this size."""
GLASS_RGB = np.array([244, 242, 245])
HAEMATOXYLIN_DENSITY = np.array([1.45, 1.85, 0.80])
EOSIN_DENSITY = np.array([0.16, 1.10, 0.48])
"""Optical densities in red, green and blue, at full strength."""

type DuctType = Literal["solid", "cribriform", "comedo", "normal", "lobule"]
DCIS_TYPES: tuple[DuctType, ...] = ("comedo", "cribriform", "solid")


@dataclass(frozen=True)
class SyntheticDuct:
    """The ground truth of one drawn duct or lobule."""

    outline: Polygon
    """In level-0 pixels."""
    duct_type: DuctType

    @property
    def is_dcis(self) -> bool:
        """Whether `duct_type` is a DCIS pattern."""
        return self.duct_type in DCIS_TYPES


def draw_slide(
    path: Path | str, *, size_mm: float | tuple[float, float] = (2.0, 1.5), seed: int = 0
) -> list[SyntheticDuct]:
    """Write a pyramidal JPEG TIFF at 0.5 µm/px to `path`, and return its ducts.

    `size_mm` is (width, height), or the side of a square. The same `seed` gives the same image.
    """
    rgb, ducts = draw_image(size_mm=size_mm, seed=seed)
    with tifffile.TiffWriter(path) as writer:
        for factor in (1, 4, 16):
            height, width = rgb.shape[0] // factor, rgb.shape[1] // factor
            writer.write(
                cv2.resize(rgb[: height * factor, : width * factor], (width, height), interpolation=cv2.INTER_AREA),
                photometric="rgb",
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": 85},
                resolution=(1e4 / MPP / factor,) * 2,
                resolutionunit="centimeter",
                subfiletype=int(factor > 1),
                description="A synthetic slide, drawn by gpudcis",
                metadata=None,
            )
    return ducts


def draw_image(
    *, size_mm: float | tuple[float, float] = (2.0, 1.5), seed: int = 0
) -> tuple[np.ndarray, list[SyntheticDuct]]:
    """Return uint8 RGB [H, W, 3] at 0.5 µm/px and its ducts. The parameters are those of `draw_slide`."""
    width, height = (round(side * 1000 / MPP) for side in np.broadcast_to(size_mm, 2))
    canvas = _SectionCanvas(height, width, np.random.default_rng(seed))
    max_radius = min(330.0, 0.2 * min(height, width))
    area_mm2 = height * width * (MPP / 1000) ** 2
    requested_ducts: list[tuple[DuctType, float]] = [
        (DCIS_TYPES[n % 3], max_radius * 0.86 ** (n % 4)) for n in range(max(1, round(1.7 * area_mm2)))
    ]
    requested_ducts += [("lobule", 0.62 * max_radius) for _ in range(round(area_mm2 + 0.2))]
    requested_ducts += [("normal", 70.0) for _ in range(max(1, round(1.7 * area_mm2)))]
    placed = [
        (duct_type, ring) for duct_type, radius in requested_ducts if (ring := canvas.position_duct(radius)) is not None
    ]
    canvas.draw_stroma()
    for duct_type, ring in placed:
        canvas.draw_duct(duct_type, ring)
    return canvas.render_rgb(), [SyntheticDuct(Polygon(ring), duct_type) for duct_type, ring in placed]


class _SectionCanvas:
    """Draws haematoxylin and eosin amounts into the two channels of `stains`; `render_rgb` converts them to colour."""

    def __init__(self, height: int, width: int, rng: np.random.Generator) -> None:
        self.rng, self.size = rng, np.array([width, height])
        self.stains = np.zeros((height, width, 2), np.uint8)
        self.tissue_outline = (
            self.size / 2
            + self.generate_ring(np.zeros(2), 1, aspect_ratio=1, irregularity=0.035, squareness=0.75) * self.size * 0.44
        )
        self.fat_centre, self.fat_radius = self.size * (0.86, 0.2), 0.3 * min(height, width)
        self.occupied_circles = [(self.fat_centre, self.fat_radius)]

    def generate_ring(
        self,
        centre: np.ndarray,
        radius: float,
        aspect_ratio: float = 0.8,
        irregularity: float = 0.035,
        squareness: float = 1,
    ) -> np.ndarray:
        """Return the (x, y) points of a smooth, irregular closed curve."""
        angle = np.linspace(0, 2 * np.pi, 128, endpoint=False)
        harmonics = np.arange(2, 8)[:, None]
        radial_scale = 1 + (
            self.rng.normal(0, 2 * irregularity / harmonics)
            * np.cos(harmonics * angle + self.rng.uniform(0, 7, (6, 1)))
        ).sum(0)
        x, y = (np.sign(wave) * np.abs(wave) ** squareness for wave in (np.cos(angle), np.sin(angle)))
        rotation = np.exp(1j * self.rng.uniform(0, np.pi)) if aspect_ratio < 1 else 1
        points = radius * radial_scale * (x + 1j * aspect_ratio * y) * rotation
        return centre + np.column_stack([points.real, points.imag])

    def position_duct(self, radius: float) -> np.ndarray | None:
        """Return a ring in unoccupied tissue with a margin of stroma, or None if no position is found."""
        tissue_outline = self.tissue_outline.astype(np.float32)
        for centre in self.rng.uniform(0, self.size, (300, 2)):
            is_free = all(
                np.hypot(*(centre - other)) > radius + other_radius + 50
                for other, other_radius in self.occupied_circles
            )
            if is_free and cv2.pointPolygonTest(tissue_outline, tuple(centre), True) > 1.15 * radius + 20:
                self.occupied_circles.append((centre, radius))
                return self.generate_ring(centre, radius)
        return None

    def generate_noise(self, feature_size: float) -> np.ndarray:
        """Return smooth uint8 noise with mean 128 and features about `feature_size` pixels wide."""
        coarse = self.rng.integers(0, 256, (self.size[::-1] / feature_size).astype(int) + 2, np.uint8)
        return cv2.resize(coarse, tuple(self.size), interpolation=cv2.INTER_CUBIC)

    def fill_ring(self, ring: np.ndarray, haematoxylin: float, eosin: float) -> None:
        cv2.fillPoly(self.stains, [_to_fixed_point(ring)], (haematoxylin, eosin), shift=3)

    def draw_nucleus(
        self,
        position: np.ndarray,
        major_radius: float,
        minor_radius: float,
        angle: float,
        stain: float,
        is_vesicular: bool = False,
    ) -> None:
        box = (tuple(position), (2 * major_radius, 2 * minor_radius), np.degrees(angle))
        cv2.ellipse(self.stains, box, (stain, 50), -1)
        if is_vesicular:  # Pale chromatin inside a dark membrane, and a nucleolus.
            cv2.ellipse(
                self.stains, (box[0], (2 * major_radius - 4, 2 * minor_radius - 4), box[2]), (0.68 * stain, 45), -1
            )
            cv2.circle(
                self.stains, tuple((position + self.rng.normal(0, 1.6, 2)).astype(int)), 2, (1.2 * stain, 90), -1
            )

    def compute_collagen_direction(self, points: np.ndarray) -> np.ndarray:
        """Return the collagen direction at `points` as unit complex numbers: waves that bend around each duct."""
        x, y = points.T
        doubled = np.exp(2j * (0.4 + 0.5 * np.sin(x / 410 + y / 570) + 0.35 * np.sin(y / 130 - x / 240)))
        for centre, radius in self.occupied_circles[1:]:
            offset = x - centre[0] + 1j * (y - centre[1])
            distance = np.abs(offset) + 1e-6
            doubled -= 6 * np.exp((radius - np.maximum(distance, radius)) / 70) * (offset / distance) ** 2
        return np.exp(0.5j * np.angle(doubled))

    def draw_stroma(self) -> None:
        rng, area = self.rng, self.size.prod()
        self.stains[:] = 12, 105
        starts = rng.uniform(0, self.size, (area // 330, 2))
        directions = self.compute_collagen_direction(starts)[:, None]
        steps = np.linspace(-1, 1, 6) * rng.uniform(12, 55, (len(starts), 1))
        fibres = directions * (steps + 1j * rng.normal(0, 1.8, steps.shape))
        fibres = _to_fixed_point(starts[:, None] + np.stack([fibres.real, fibres.imag], axis=-1))
        fibre_styles = [(16, 140, 5), (10, 85, 4), (18, 165, 2), (4, 35, 2), (14, 125, 3), (6, 55, 1), (20, 150, 1)]
        for group, (haematoxylin, eosin, thickness) in zip(
            np.array_split(fibres, len(fibre_styles)), fibre_styles, strict=True
        ):
            cv2.polylines(self.stains, list(group), False, (haematoxylin, eosin), thickness, shift=3)
        cells = rng.uniform(0, self.size, (area // 5200, 2))
        for position, direction in zip(cells, np.angle(self.compute_collagen_direction(cells)), strict=True):
            if rng.random() < 0.15:
                self.draw_nucleus(position, 5, 4.6, direction, 215)
            else:
                self.draw_nucleus(position, rng.uniform(7, 14), rng.uniform(1.8, 3.2), direction, rng.uniform(120, 190))
        self.draw_fat()
        glass = np.ones(self.stains.shape[:2], np.uint8)
        cv2.fillPoly(glass, [_to_fixed_point(self.tissue_outline)], 0, shift=3)
        cv2.copyTo(np.zeros_like(self.stains), glass, self.stains)

    def draw_fat(self) -> None:
        extent = int(self.fat_radius) + 400
        cells = cv2.Subdiv2D((0, 0, 2 * extent + 200, 2 * extent + 200))
        cells.insert((self.generate_lattice(np.full(2, 100.0), np.full(2, 2 * extent + 100), 115, 0.3)).tolist())
        for corners, centre in zip(*cells.getVoronoiFacetList([]), strict=True):
            if np.hypot(*(np.asarray(centre) - extent - 100)) < self.fat_radius * self.rng.uniform(0.7, 1.0) - 40:
                droplet = Polygon(np.asarray(corners) - extent - 100 + self.fat_centre).buffer(-32).buffer(30)
                if not droplet.is_empty:
                    self.fill_ring(np.array(droplet.exterior.coords), 0, 0)

    def generate_lattice(
        self, lower_corner: np.ndarray, upper_corner: np.ndarray, spacing: float, jitter: float
    ) -> np.ndarray:
        """Return the (x, y) points of a hexagonal lattice, displaced by up to `jitter` × `spacing`."""
        x, y = np.meshgrid(
            np.arange(lower_corner[0], upper_corner[0], spacing),
            np.arange(lower_corner[1], upper_corner[1], 0.87 * spacing),
        )
        x[::2] += spacing / 2
        points = np.column_stack([x.ravel(), y.ravel()])
        return points + self.rng.uniform(-jitter, jitter, points.shape) * spacing

    def draw_nuclei_along_ring(
        self, ring: np.ndarray, spacing: float, major_radius: float, minor_radius: float, stain: float
    ) -> None:
        """Draw nuclei every `spacing` pixels, with their major axis tangent to `ring`."""
        outline = Polygon(ring).exterior
        for distance in np.arange(0, outline.length - spacing / 2, spacing):
            position, next_position = (np.array(outline.interpolate(distance + step).coords[0]) for step in (0, 2))
            size, shade = self.rng.uniform(0.8, 1.15, 2)
            angle = np.arctan2(*(next_position - position)[::-1])
            self.draw_nucleus(
                position + self.rng.normal(0, 1.4, 2), major_radius * size, minor_radius * size, angle, stain * shade
            )

    def draw_duct(self, duct_type: DuctType, ring: np.ndarray) -> None:
        centre, radius = ring.mean(0), np.sqrt(Polygon(ring).area / np.pi)
        if duct_type == "normal":
            self.draw_gland(ring, radius)
        elif duct_type == "lobule":
            for position in _select_inside(self.generate_lattice(ring.min(0), ring.max(0), 78, 0.1), ring, 26):
                size = self.rng.uniform(31, 39)
                self.draw_gland(self.generate_ring(position, size, 0.88), size)
        else:
            self.draw_lesion(duct_type, ring, centre, radius)

    def draw_gland(self, ring: np.ndarray, radius: float) -> None:
        """Draw two layers of small nuclei around a lumen."""
        self.fill_ring(ring, 48, 85)
        self.draw_nuclei_along_ring(_scale_ring(ring, 1 - 3 / radius), 17, 5, 3, 185)
        self.draw_nuclei_along_ring(_scale_ring(ring, 1 - 14 / radius), 11, 4.4, 6.2, 170)
        self.fill_ring(_scale_ring(ring, max(0.16, 1 - 29 / radius)), 2, 10)

    def draw_lesion(self, duct_type: DuctType, ring: np.ndarray, centre: np.ndarray, radius: float) -> None:
        """Draw a distended duct of large nuclei, inside a thin rim of flattened nuclei."""
        rng = self.rng
        self.fill_ring(_scale_ring(ring, 1 + 6 / radius), 16, 150)
        self.fill_ring(ring, 46, 80)
        holes = []
        if duct_type == "comedo":
            holes = [self.generate_ring(centre, 0.46 * radius, 0.9, 0.07)]
        elif duct_type == "cribriform":
            hole_centres = _select_inside(self.generate_lattice(ring.min(0), ring.max(0), 125, 0.16), ring, 68)
            holes = [self.generate_ring(position, rng.uniform(20, 42), 0.88) for position in hole_centres]
        cells = _select_inside(self.generate_lattice(ring.min(0), ring.max(0), 21, 0.26), ring, 11)
        for hole in holes:
            cells = _select_inside(cells, hole, 9, sign=-1)
        for position in cells:
            cv2.circle(self.stains, tuple(position.astype(int)), 12, (rng.uniform(32, 56), rng.uniform(58, 98)), -1)
        for position in cells[rng.random(len(cells)) < 0.92]:
            size, aspect_ratio, angle, stain = rng.uniform((6.5, 0.68, 0, 120), (10.5, 0.95, np.pi, 195))
            self.draw_nucleus(position, size, size * aspect_ratio, angle, stain, is_vesicular=True)
        self.draw_nuclei_along_ring(_scale_ring(ring, 1 - 2 / radius), 34, 8, 2.6, 185)
        for hole in holes:
            self.fill_ring(hole, 2, 8)
        if duct_type == "comedo":
            debris = _scale_ring(holes[0], 0.93)
            self.fill_ring(debris, 20, 150)
            for position in _select_inside(self.generate_lattice(debris.min(0), debris.max(0), 9, 0.5), debris, 2):
                is_nuclear_debris = rng.random() < 0.07
                colour = (210, 60) if is_nuclear_debris else (rng.uniform(10, 34), rng.uniform(70, 200))
                cv2.circle(
                    self.stains,
                    tuple(position.astype(int)),
                    int(rng.integers(1, 4 if is_nuclear_debris else 6)),
                    colour,
                    -1,
                )

    def render_rgb(self) -> np.ndarray:
        stain_variation = cv2.addWeighted(self.generate_noise(2.6), 0.33, self.generate_noise(130), 0.14, 68)
        haematoxylin, eosin = (
            cv2.GaussianBlur(cv2.multiply(stain, stain_variation, scale=1 / 128), (5, 5), 0.85)
            for stain in cv2.split(self.stains)
        )
        amounts = np.arange(256)[:, None] / 200
        haematoxylin_transmission = np.rint(GLASS_RGB * np.exp(-amounts * HAEMATOXYLIN_DENSITY)).astype(np.uint8)
        eosin_transmission = np.rint(255 * np.exp(-amounts * EOSIN_DENSITY)).astype(np.uint8)
        return cv2.multiply(
            cv2.applyColorMap(haematoxylin, haematoxylin_transmission[:, None]),
            cv2.applyColorMap(eosin, eosin_transmission[:, None]),
            scale=1 / 255,
        )


def _to_fixed_point(points: np.ndarray) -> np.ndarray:
    """Convert to OpenCV coordinates with three fractional bits."""
    return np.rint(points * 8).astype(np.int32)


def _scale_ring(ring: np.ndarray, factor: float) -> np.ndarray:
    return ring.mean(0) + (ring - ring.mean(0)) * factor


def _select_inside(points: np.ndarray, ring: np.ndarray, margin: float, sign: int = 1) -> np.ndarray:
    """Return the points more than `margin` pixels inside `ring`, or outside it if `sign` is -1."""
    contour = ring.astype(np.float32)
    depths = np.array([cv2.pointPolygonTest(contour, point, True) for point in points.tolist()])
    return points[sign * depths > margin]
