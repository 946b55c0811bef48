// What to do about a class that is not known well.

import { quoted } from "./ui.js";

const ENOUGH_PHOTOS = 10;
const LOOKALIKE_SHARE = 1 / 6; // as in stats/assessment.py

export const adviceFor = (photos, estimate) =>
  [
    photos > 0 && photos < ENOUGH_PHOTOS && `Too few photos to rely on: add ${ENOUGH_PHOTOS - photos} more.`,
    estimate?.share >= LOOKALIKE_SHARE && `It looks much like ${quoted(estimate.taken_for)}: add photos that show the difference.`,
  ].filter(Boolean);
