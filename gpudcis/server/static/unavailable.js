// Keeps keyboard navigation working on a slide that has no viewer.
import { SLIDE_KEYS, bindKeys } from "./common.js";

bindKeys({ ...SLIDE_KEYS, n: SLIDE_KEYS["]"], p: SLIDE_KEYS["["] });
