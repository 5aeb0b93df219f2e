// The products of attention's tiles. A block owns 128 rows, and each of its warps 16, in registers.
// Of 8 columns of those, a thread holds two adjacent ones in two rows. The other operand passes by in shared memory.

enum { STEP = 32 / SIZE, CHUNK = 16 / SIZE, OWNED = 128, TILE = $tile };

#define QUAD ((int)threadIdx.x % 4)
#define ROW(i) ((int)threadIdx.x / WARP * 16 + (int)threadIdx.x % WARP / 4 + (i) / 2 * 8)
#define COLUMN(j, i) ((j) * 8 + QUAD * 2 + (i) % 2)
#define EACH_OF(count) UNROLLED for (int j = 0; j < (count) / 8; j++) UNROLLED for (int i = 0; i < 4; i++)
#define PADDED(width) (((width) + 15) / 16 * 16)

// A matrix in the GPU's memory, whose rows start at multiples of 16 bytes. Beyond it are zeros.
template <int WIDTH> struct Matrix {
  const Element *first;
  int step, rows;
  __device__ bool holds(int row, int column) const { return row < rows && (WIDTH % 16 == 0 || column < WIDTH); }
  __device__ const Element *at(int row, int column) const { return first + (row * step + column); }
};

// Some of a matrix's rows in shared memory. The gap after each keeps neighbouring rows in different banks.
template <int WIDTH> struct alignas(16) Tile {
  Element rows[TILE][PADDED(WIDTH) + CHUNK];

  __device__ __forceinline__ void fetch(Matrix<WIDTH> from, int first) {
    enum { ACROSS = PADDED(WIDTH) / CHUNK };
    UNROLLED for (int start = 0; start < TILE * ACROSS; start += THREADS) {
      const int row = (start + threadIdx.x) / ACROSS, column = (start + threadIdx.x) % ACROSS * CHUNK;
      const bool exists = from.holds(first + row, column);
      if (TILE * ACROSS % THREADS == 0 || row < TILE)
        start_copy<16>(&rows[row][column], exists ? from.at(first + row, column) : from.first, exists);
    }
  }
};

// A block's own rows of a matrix.
template <int WIDTH> struct Owned {
  unsigned words[PADDED(WIDTH) / STEP][4];

  __device__ __forceinline__ Owned(Matrix<WIDTH> from, int first) {
    UNROLLED for (int s = 0; s < PADDED(WIDTH) / STEP; s++) UNROLLED for (int w = 0; w < 4; w++) {
      const int row = first + ROW(w % 2 * 2), column = s * STEP + (QUAD + w / 2 * 4) * (4 / SIZE);
      words[s][w] = from.holds(row, column) ? *(const unsigned *)from.at(row, column) : 0;
    }
  }
};

typedef float Products[TILE / 8][4];  // of the own rows with those of a tile

template <int WIDTH> INLINE void against(Products &products, const Owned<WIDTH> &own, const Tile<WIDTH> &tile) {
  EACH_OF(TILE) products[j][i] = 0;
  UNROLLED for (int s = 0; s < PADDED(WIDTH) / STEP; s++) UNROLLED for (int j = 0; j < TILE / 8; j += 2) {
    unsigned b[4];
    load_squares<false>(b, &tile.rows[j * 8][s * STEP], sizeof tile.rows[0]);
    multiply(products[j], own.words[s], b[0], b[1]);
    multiply(products[j + 1], own.words[s], b[2], b[3]);
  }
}

// For each of the own rows, a weighted sum of the rows of tiles.
template <int WIDTH> struct Sums {
  float values[PADDED(WIDTH) / 8][4] = {};

  __device__ __forceinline__ void add(const Products &weights, const Tile<WIDTH> &tile) {
    if (SIZE == 2) UNROLLED for (int k = 0; k < TILE / 8; k += 2) {
      unsigned a[4], b[4];
      UNROLLED for (int w = 0; w < 4; w++)
        a[w] = pack(Element(), weights[k + w / 2][w % 2 * 2], weights[k + w / 2][w % 2 * 2 + 1]);
      UNROLLED for (int j = 0; j < PADDED(WIDTH) / 8; j += 2) {
        load_squares<true>(b, &tile.rows[k * 8][j * 8], sizeof tile.rows[0]);
        multiply(values[j], a, b[0], b[2]);
        multiply(values[j + 1], a, b[1], b[3]);
      }
    }
    else UNROLLED for (int j = 0; j < PADDED(WIDTH) / 8; j++) {
      float part[4] = {};  // tensor cores round their sums towards zero, so long ones are added up outside them
      UNROLLED for (int k = 0; k < TILE / 8; k++) {  // the terms are taken in the order in which threads hold them
        const float(&x)[4] = weights[k];
        const unsigned a[4] = {__float_as_uint(x[0]), __float_as_uint(x[2]), __float_as_uint(x[1]), __float_as_uint(x[3])};
        const unsigned *b = (const unsigned *)&tile.rows[COLUMN(k, 0)][j * 8 + threadIdx.x % WARP / 4];
        multiply(part, a, b[0], b[sizeof tile.rows[0] / 4]);
      }
      UNROLLED for (int i = 0; i < 4; i++) values[j][i] += part[i];
    }
  }

  // Stores the sums as rows of a matrix from `first` on, times a factor for each of the thread's two rows.
  __device__ __forceinline__ void write(Matrix<WIDTH> to, int first, float upper, float lower) const {
    EACH_OF(WIDTH) if (i % 2 == 0 && first + ROW(i) < to.rows) {
      const float pair[2] = {values[j][i] * (i ? lower : upper), values[j][i + 1] * (i ? lower : upper)};
      void *address = (void *)to.at(first + ROW(i), COLUMN(j, i));
      if (SIZE == 2) *(unsigned *)address = pack(Element(), pair[0], pair[1]);
      else store((float *)address, pair);
    }
  }
};
