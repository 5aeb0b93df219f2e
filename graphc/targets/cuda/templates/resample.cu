// Linear interpolation of an image at given places, or its transpose. The places of an axis never fall.

// The first pixel of the operand that may weigh in result `i`. It is not negative, whatever the places hold.
INLINE int first_source(const float *places, int i, int size) {
  if (!$transposed) return places[i] > 0 ? (places[i] < size ? (int)places[i] : size) : 0;
  int low = 0, high = size;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (places[middle] > i - 1) high = middle;
    else low = middle + 1;
  }
  return low;
}

INLINE float weight(const float *places, int i, int source) {
  return 1 - fabsf($transposed ? places[source] - i : places[i] - source);
}

INLINE bool is_near(const float *places, int i, int source, int size) {
  return source < size && ($transposed ? places[source] < i + 1 : source - 1 < places[i]);
}

INLINE void anchor(const Call *call, int i, float (&y)[LANES]) {
  const float *y_places = (const float *)call->arguments[$y_places];
  const float *x_places = (const float *)call->arguments[$x_places];
  const Pixel to = pixel_at(i, $result_height, $result_width, $channels);
  const int left = first_source(x_places, to.x, $width);
  EACH_LANE y[lane] = 0;
  Pixel from = to;
  ROLLED for (from.y = first_source(y_places, to.y, $height); is_near(y_places, to.y, from.y, $height); from.y++)
    ROLLED for (from.x = left; is_near(x_places, to.x, from.x, $width); from.x++) {
      const float share = weight(y_places, to.y, from.y) * weight(x_places, to.x, from.x);
      float x[LANES];
      read0(call, index_of(from, $height, $width, $channels), x);
      EACH_LANE y[lane] = fmaf(x[lane], share, y[lane]);
    }
}
