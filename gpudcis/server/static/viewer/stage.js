// The OpenSeadragon view of the slide. Its viewport coordinates are micrometres on the slide.
import { getElement } from "../common.js";

const MAX_PIXELS_PER_UM = 8, MAX_FOCUS_PIXELS_PER_UM = 2, MAX_SCALE_BAR_PX = 150, TILE_TIMEOUT_MS = 5000;

export const formatLength = (lengthUm) =>
  lengthUm < 1000 ? `${Number(lengthUm.toPrecision(3))} µm` : `${Number((lengthUm / 1000).toPrecision(3))} mm`;

export class Stage {
  constructor(config) {
    this.config = config;
    const [widthUm, heightUm] = config.extentUm, navigatorScale = 140 / Math.max(widthUm, heightUm);
    this.viewer = OpenSeadragon({
      id: "slide", drawer: "canvas", showNavigationControl: false, keyboardNavEnabled: false, tabIndex: -1,
      animationTime: matchMedia("(prefers-reduced-motion)").matches ? 0 : 0.35,
      immediateRender: true, maxTilesPerFrame: 12, maxImageCacheCount: 800, imageLoaderLimit: 8,
      minZoomImageRatio: 0.7, maxZoomPixelRatio: MAX_PIXELS_PER_UM * config.grid.mpp, zoomPerScroll: 1.35,
      gestureSettingsMouse: { clickToZoom: false, dblClickToZoom: true },
      showNavigator: true, navigatorPosition: "BOTTOM_RIGHT", navigatorAutoFade: false, navigatorOpacity: 1, navigatorBackground: "#fff",
      navigatorWidth: `${Math.max(40, widthUm * navigatorScale)}px`, navigatorHeight: `${Math.max(40, heightUm * navigatorScale)}px`,
      navigatorBorderColor: "#fff", navigatorDisplayRegionColor: "#5a3fa0",
    });
    this.viewer.addHandler("update-viewport", () => this.#updateScaleBar());
  }

  // Adds the server's `layer`, whose levels are numbered from the finest. Resolves to OpenSeadragon's TiledImage.
  addLayer(layer, { width, height, mpp, maxLevel }, opacity = 1) {
    const finestLevel = Math.ceil(Math.log2(Math.max(width, height)));
    const tileSource = {
      width, height, tileSize: this.config.tileSide, minLevel: finestLevel - maxLevel, maxLevel: finestLevel,
      getTileUrl: (level, column, row) => `${this.config.api}/tiles/${layer}/${finestLevel - level}/${column}/${row}`,
    };
    return new Promise((resolve, reject) => {
      this.viewer.addTiledImage({ tileSource, width: width * mpp, opacity, success: ({ item }) => resolve(item), error: reject });
    });
  }

  // Resolves once the visible tiles of the slide have loaded, or after TILE_TIMEOUT_MS.
  waitForTiles() {
    return new Promise((resolve) => {
      this.viewer.world.getItemAt(0).whenFullyLoaded(resolve);
      setTimeout(resolve, TILE_TIMEOUT_MS);
    });
  }

  // The visible area as it is drawn now: its corner and size in µm, and CSS pixels per µm.
  getView() {
    const { x, y, width, height } = this.viewer.viewport.getBounds(true);
    return { x, y, width, height, scale: this.viewer.viewport.getContainerSize().x / width };
  }

  toSlidePoint(position) {
    const { x, y } = this.viewer.viewport.pointFromPixel(position, true);
    return [x, y];
  }

  focusBounds([left, top, right, bottom], immediately = false) {
    const size = this.viewer.viewport.getContainerSize();
    const scale = Math.min(0.72 * size.x / (right - left), 0.72 * size.y / (bottom - top), MAX_FOCUS_PIXELS_PER_UM);
    // Not fitBounds, whose pan is lost if the user zooms before it ends.
    const center = new OpenSeadragon.Point((left + right) / 2, (top + bottom) / 2);
    this.viewer.viewport.zoomTo(scale / size.x, null, immediately).panTo(center, immediately);
  }

  fitSlide(immediately = false) {
    this.viewer.viewport.goHome(immediately);
  }

  zoomBy(factor) {
    this.viewer.viewport.zoomBy(factor).applyConstraints();
  }

  // `x` and `y` are fractions of the view.
  panBy(x, y) {
    const { width, height } = this.viewer.viewport.getBounds();
    this.viewer.viewport.panBy(new OpenSeadragon.Point(x * width, y * height)).applyConstraints();
  }

  #updateScaleBar() {
    const { scale } = this.getView(), maxLengthUm = MAX_SCALE_BAR_PX / scale;
    const power = 10 ** Math.floor(Math.log10(maxLengthUm));
    const lengthUm = ([5, 2].find((step) => step * power <= maxLengthUm) ?? 1) * power;
    getElement("scale-bar").style.width = `${lengthUm * scale}px`;
    getElement("scale-bar").textContent = formatLength(lengthUm);
  }
}
