// cuBLAS counts the FLOPs of its matmuls, and computes nothing.
#include "card.h"

extern "C" {
using P = void*;
int cublasCreate_v2(Blas** out) {
  *out = new Blas;
  return 0;
}
int cublasSetStream_v2(Blas* blas, void* stream) {
  blas->stream = stream;
  return 0;
}
int cublasSetMathMode(Blas* blas, int math) {
  blas->math = math;
  return 0;
}
int cublasGetMathMode(Blas* blas, int* math) {
  *math = blas->math;
  return 0;
}
NOTHING(cublasDestroy_v2)
NOTHING(cublasSetWorkspace_v2)
NOTHING(cublasGetPointerMode_v2)
NOTHING(cublasSetPointerMode_v2)
NOTHING(cublasSetSmCountTarget)
NOTHING(cublasSdot_v2)
NOTHING(cublasDdot_v2)
NOTHING(cublasDotEx)
NOTHING(cublasSgemv_v2)
NOTHING(cublasDgemv_v2)
NOTHING(cublasStrsm_v2)
NOTHING(cublasStrsmBatched)
int cublasSgemm_v2(Blas* blas, int, int, int m, int n, int k) {
  return matmul(blas, 0, m, n, k);
}
int cublasDgemm_v2(Blas* blas, int, int, int m, int n, int k) {
  return matmul(blas, 0, m, n, k);
}
int cublasGemmEx(Blas* blas, int, int, int m, int n, int k, P, P, int type) {
  return matmul(blas, type, m, n, k);
}
int cublasSgemmEx(Blas* blas, int, int, int m, int n, int k, P, P, int type) {
  return matmul(blas, type, m, n, k);
}
int cublasSgemmStridedBatched(Blas* blas, int, int, int m, int n, int k, P, P, int,
                              long, P, int, long, P, P, int, long, int batch) {
  return matmul(blas, 0, m, n, k, batch);
}
int cublasDgemmStridedBatched(Blas* blas, int, int, int m, int n, int k, P, P, int,
                              long, P, int, long, P, P, int, long, int batch) {
  return matmul(blas, 0, m, n, k, batch);
}
int cublasGemmStridedBatchedEx(Blas* blas, int, int, int m, int n, int k, P, P,
                               int type, int, long, P, int, int, long, P, P, int, int,
                               long, int batch) {
  return matmul(blas, type, m, n, k, batch);
}
int cublasLtMatmulDescCreate(intptr_t* out, int compute) {
  *out = compute;
  return 0;
}
int cublasLtMatrixLayoutCreate(Layout** out, int type, int64_t rows, int64_t columns) {
  *out = new Layout{type, rows, columns};
  return 0;
}
int cublasLtMatrixLayoutSetAttribute(Layout* layout, int which, int* value) {
  if (which == 5) layout->batch = *value;
  return 0;
}
int cublasLtMatrixLayoutDestroy(Layout* layout) {
  delete layout;
  return 0;
}
int cublasLtMatmulAlgoGetHeuristic(P, P, P, P, P, P, P, int, void* results,
                                   int* found) {
  memset(results, 0, 96);
  *found = 1;
  return 0;
}
int cublasLtMatmul(P, intptr_t compute, P, P, Layout* a, P, P, P, P, P, P, Layout* out,
                   P, P, size_t, void* stream) {
  return matmul(stream, 2.0 * a->rows * a->columns * out->columns * out->batch,
                rate_of(a->type, compute == 77));
}
int cublasLtMatmulPreferenceCreate(void** out) {
  *out = &counts;
  return 0;
}
NOTHING(cublasLtMatmulDescDestroy)
NOTHING(cublasLtMatmulDescSetAttribute)
NOTHING(cublasLtMatmulPreferenceDestroy)
NOTHING(cublasLtMatmulPreferenceSetAttribute)
}
