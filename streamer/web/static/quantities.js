// Parses and formats lengths. A number may have a decimal comma, be a fraction, and carry a unit.

const MM_PER_UNIT = { mm: 1, cm: 10, m: 1000, um: 0.001, μm: 0.001, in: 25.4, inch: 25.4, inches: 25.4, '"': 25.4, "′′": 25.4, "”": 25.4, mil: 0.0254, mils: 0.0254, ft: 304.8, km: 1e6, mi: 1609344 };
const QUANTITY_PATTERN = /^(?:(\d+[.,]?\d*|[.,]\d+)|(?:(\d+)\s+)?(\d+)\s*[/⁄]\s*(\d+))\s*([^\d\s.,]*)\.?$/;
// For each of the report's units, the units of longer distances with the length from which they are used.
const MIN_MM_BY_UNIT = { mm: { km: 1e6, m: 1000 }, in: { mi: MM_PER_UNIT.mi, ft: 3 * MM_PER_UNIT.ft } };
let units = "mm";

export const getUnits = () => units;
// `newUnits` is "mm" or "in".
export const setUnits = (newUnits) => (units = newUnits);

// Returns [value, unit]. The value is NaN if `text` is not a quantity.
function parseQuantity(text) {
  // Without the space, NFKC would turn 1½ into 11⁄2.
  const normalised = text.replace(/[¼-¾⅐-⅞]/, " $&").normalize("NFKC").trim().toLowerCase();
  const [isMatch, decimal, whole = 0, numerator, denominator, unit] = QUANTITY_PATTERN.exec(normalised) ?? [];
  // A fraction is usually meant as inches, so it must have a unit.
  if (!isMatch || (denominator && !unit)) return [NaN, ""];
  // “1,500 µm” has a thousands separator, but it would be read as 0.0015 mm.
  if (["um", "μm"].includes(unit) && /^[1-9]\d*[.,]\d{3}$/.test(decimal)) return [NaN, ""];
  const value = decimal ? Number(decimal.replace(",", ".")) : Number(whole) + numerator / denominator;
  return [Number.isFinite(value) ? value : NaN, unit];
}

// Returns null for empty text, and NaN for invalid text. A number without a unit is in `defaultUnit`.
export function parseLengthMm(text, defaultUnit = units) {
  if (!text.trim()) return null;
  const [value, unit] = parseQuantity(text);
  const mmPerUnit = Object.hasOwn(MM_PER_UNIT, unit || defaultUnit) ? MM_PER_UNIT[unit || defaultUnit] : NaN;
  return Number((value * mmPerUnit).toPrecision(12));
}

// Parses a score from 0 to 1, or a percentage. Returns null for empty text, and NaN for invalid text.
export function parseScore(text) {
  if (!text.trim()) return null;
  const [value, unit] = parseQuantity(text);
  const score = unit === "%" || value > 1 ? value / 100 : value;
  return ["", "%"].includes(unit) && score <= 1 ? score : NaN;
}

const SIGNIFICANT_DIGITS_FORMAT = new Intl.NumberFormat("en-GB", { maximumSignificantDigits: 3 });
const INTEGER_FORMAT = new Intl.NumberFormat("en-GB", { maximumFractionDigits: 0 });

export const formatInteger = (value) => INTEGER_FORMAT.format(value);
export const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

const selectUnit = (lengthMm) => Object.entries(MIN_MM_BY_UNIT[units]).find(([, minMm]) => lengthMm >= minMm)?.[0] ?? units;

export const formatLengthMm = (lengthMm, unit = selectUnit(lengthMm)) => `${SIGNIFICANT_DIGITS_FORMAT.format(lengthMm / MM_PER_UNIT[unit])} ${unit}`;

// Keeps whole millimetres or inches however long the distance is.
export function formatDistanceMm(distanceMm) {
  const value = distanceMm / MM_PER_UNIT[units];
  return value < 100 ? formatLengthMm(distanceMm, units) : `${formatInteger(value)} ${units}`;
}

// A width that a person entered is rounded only to hide the error of its conversion.
export const formatEnteredWidthMm = (widthMm) => `${Number((widthMm / MM_PER_UNIT[units]).toPrecision(4))} ${units}`;

// Returns the length of a scale bar, which is round in the unit that `formatLengthMm` selects.
export function roundScaleLengthMm(maxLengthMm) {
  const mmPerUnit = MM_PER_UNIT[selectUnit(maxLengthMm)];
  const lengthMm = mmPerUnit * roundScaleLength(maxLengthMm / mmPerUnit);
  return selectUnit(lengthMm) === selectUnit(maxLengthMm) ? lengthMm : roundScaleLengthMm(lengthMm);
}

// Rounds down to 1, 2 or 5 times a power of ten.
export function roundScaleLength(length) {
  const power = 10 ** Math.floor(Math.log10(length));
  return [5, 2, 1].find((factor) => factor * power <= length) * power;
}
