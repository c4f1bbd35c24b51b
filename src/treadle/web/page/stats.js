// The little arithmetic that the charts need.

// Student's t at 95%, by degrees of freedom.
const T = [0, 12.71, 4.3, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23];

export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const mean = (values) => sum(values) / values.length;
export const clamp = (value, low, high) => Math.min(high, Math.max(low, value));

/** Gives each point the mean of its neighbourhood as `trend`, with that mean's 95% interval. */
export function smooth(points) {
  if (points.length < 8) return points;
  const values = points.map((point) => point.y);
  const range = [Math.min(...values), Math.max(...values)];
  const reach = Math.max(2, Math.round(points.length / 30));
  return points.map((point, n) => {
    const near = values.slice(Math.max(0, n - reach), n + reach + 1);
    const trend = mean(near);
    const variance = sum(near.map((value) => (value - trend) ** 2)) / (near.length - 1);
    const margin = (T[near.length - 1] ?? 2.1) * Math.sqrt(variance / near.length);
    const [low, high] = [trend - margin, trend + margin].map((end) => clamp(end, ...range));
    return { ...point, trend, low, high };
  });
}

/** Round numbers, about `wanted` steps apart in all, that cover the range. */
export function ticks(low, high, wanted, least = 0) {
  if (high - low <= Math.abs(high) * 1e-3) {
    const room = Math.abs(high) / 2 || 1;
    [low, high] = [low && low - room, high + room];
  }
  const rough = Math.max((high - low) / wanted, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, power === 1 ? 5 : 2.5, 5, 10].find((n) => n * power >= rough * 0.999);
  const [first, last] = [Math.floor(low / step + 1e-9), Math.ceil(high / step - 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, n) => (first + n) * step);
}
