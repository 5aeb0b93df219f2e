// The results of `channel_moments`, from the means of the values and of their squares.
INLINE float moments_centre(double mean, double square) { return mean; }
INLINE float moments_offset(double mean, double square) { return mean - (float)mean; }
INLINE float moments_mean_square(double mean, double square) {
  const double variance = square - mean * mean, offset = mean - (float)mean;
  return (variance < 0 ? 0 : variance) + offset * offset;
}
