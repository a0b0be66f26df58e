"""Degradations of a synthetic slide. Images are at 1 µm/px, so lengths are in µm."""

import cv2
import numpy as np

from gpudcis.diagnostics.synthetic import EOSIN_DENSITY, GLASS_RGB, HAEMATOXYLIN_DENSITY

BORDER = 300
SHAPE = (1000 + 2 * BORDER, 1400 + 2 * BORDER)
PENS = {"black": (45, 42, 48), "blue": (40, 75, 185), "green": (35, 135, 95), "red": (215, 45, 60)}
MARGIN_INKS = {
    "black": (25, 22, 25),
    "brown": (85, 65, 50),
    "green": (20, 130, 100),
    "blue": (25, 80, 190),
    "orange": (235, 130, 30),
    "yellow": (235, 205, 40),
}


def make_blank_slide(colour=GLASS_RGB):
    return np.full((*SHAPE, 3), colour, np.uint8)


def make_line_mask(points, width):
    return cv2.polylines(np.zeros(SHAPE, np.uint8), [np.array(points, np.int32)], False, 1, width) > 0


def make_disk_mask(centres, radius):
    mask = np.zeros(SHAPE, np.uint8)
    for x, y in centres:
        cv2.circle(mask, (int(x), int(y)), radius, 1, -1)
    return mask > 0


def apply_tint(rgb, mask, colour, softness=5):
    """Multiply `mask` by a transparent layer that has `colour` on glass."""
    transmittance = np.where(
        mask[..., None], np.minimum(np.array(colour) / GLASS_RGB * 255, 255).astype(np.uint8), np.uint8(255)
    )
    return cv2.multiply(rgb, cv2.blur(transmittance, (softness, softness)), scale=1 / 255)


def fill_mask(rgb, mask, colour):
    return np.where(mask[..., None], np.array(colour, np.uint8), rgb)


def apply_blur(rgb, sigma):
    return cv2.GaussianBlur(rgb, (0, 0), sigma)


def add_noise(rgb, sigma):
    noise = np.random.default_rng(0).standard_normal((400, 400, 3), np.float32) * sigma
    return cv2.add(rgb, np.tile(noise, (4, 5, 1)), dtype=cv2.CV_8U)


def fade_stain(rgb, strength):
    return cv2.LUT(rgb, np.rint(GLASS_RGB * (np.arange(256)[:, None] / GLASS_RGB) ** strength).astype(np.uint8)[None])


def replace_stains(rgb, nuclei, cytoplasm):
    """Replace the optical densities of haematoxylin and eosin with `nuclei` and `cytoplasm`."""
    densities = cv2.LUT(rgb, np.log(GLASS_RGB / np.arange(1, 257)[:, None]).astype(np.float32)[None])
    mixing = np.array([nuclei, cytoplasm]).T @ np.linalg.pinv(np.array([HAEMATOXYLIN_DENSITY, EOSIN_DENSITY]).T)
    return cv2.convertScaleAbs(cv2.exp(cv2.transform(densities, -mixing)) * GLASS_RGB.astype(np.float32))


def compute_class_fraction(result, mask, value):
    """Return the fraction of `mask` that has `value` in the result's tissue map."""
    return (result.pictures.tissue[mask[2::4, 2::4]] == value).mean()


def apply_streaky_pen(rgb, mask, colour):
    """Apply a pen stroke with soft edges, whose thickness varies by 20% over a few µm."""
    noise = cv2.GaussianBlur(np.random.default_rng(0).standard_normal(SHAPE, np.float32), (0, 0), 5)
    thickness = cv2.blur(mask.astype(np.float32), (15, 15)) * np.clip(1 + 0.2 * noise / noise.std(), 0, 2)
    transmittance = cv2.exp(thickness[..., None] * np.log(np.array(colour) / GLASS_RGB).astype(np.float32))
    return cv2.multiply(rgb, transmittance, dtype=cv2.CV_8U)


def compress_jpeg(rgb, quality=70):
    return cv2.imdecode(cv2.imencode(".jpg", rgb, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], cv2.IMREAD_COLOR)
