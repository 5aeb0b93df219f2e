// The few calls of cuDNN that need a body, for the CUDA provider's own kernels to be launched with no GPU.

#include <stddef.h>

size_t cudnnGetVersion(void) { return 92900; }
int cudnnCreate(void **handle) { *handle = (void *)16; return 0; }
int cudnnBackendCreateDescriptor(int kind, void **descriptor) { return cudnnCreate(descriptor); }

// Every list has one element, but for an engine's notes and knobs. Every number is 0.
int cudnnBackendGetAttribute(void *descriptor, int name, int type, long room, long *count, void *elements) {
  enum { INT64 = 3, INT32 = 23, KNOB_CHOICES = 302, FIRST_NOTE = 1302 };
  if (count) *count = name != KNOB_CHOICES && name < FIRST_NOTE;
  if (type == INT64 && room) *(long *)elements = 0;
  if (type == INT32 && room) *(int *)elements = 0;
  return 0;
}

int cudnnDropoutGetStatesSize(void *handle, size_t *size) { *size = 256; return 0; }
int cudnnGetReductionIndicesSize(void *handle, void *reduction, void *x, void *y, size_t *size) { *size = 256; return 0; }
int cudnnGetReductionWorkspaceSize(void *handle, void *reduction, void *x, void *y, size_t *size) { *size = 256; return 0; }

int cudnnGetRNNTempSpaceSizes(void *handle, void *rnn, int mode, void *x, size_t *work, size_t *reserve) {
  *work = *reserve = 256;
  return 0;
}

// It is asked for each matrix and bias, and they are then empty.
int cudnnGetTensorNdDescriptor(void *tensor, int room, int *type, int *rank, int *sizes, int *strides) {
  *type = 0, *rank = room;
  for (int axis = 0; axis < room; axis++) sizes[axis] = strides[axis] = 0;
  return 0;
}

int cudnnGetRNNWeightParams(void *handle, void *rnn, int layer, size_t size, void *all, int part, void *a, void **matrix, void *b, void **bias) {
  *matrix = *bias = all;
  return 0;
}
