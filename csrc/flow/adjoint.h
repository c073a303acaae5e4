// The discrete adjoint of one tile's accepted steps. Step sizes are treated as constants: they only
// choose where the solution is sampled, and the exact solution does not depend on them.
#pragma once

#include "flow/runge_kutta.h"

namespace ppfkit {

template <class T>
struct PathCotangent {
  double z = 0, logdet = 0;  // on return, z is the cotangent of the starting point
  const T* bias = nullptr;
  T* grad_bias = nullptr;
};

// For stages z_i = z + dt sum_j a_ij h_j, and a step that ends at z_7:
//   cotangent of h_j        = dt sum_{i > j} a_ij grad_z_i
//   cotangent of (dh/dz)_j  = dt a_7j grad_logdet
template <class T>
void backpropagate_tile(const Field<T>& field, const MethodConstants& constants, bool reverse,
                        const std::vector<Step<T>>& tape, PathCotangent<T>* paths, T* scratch,
                        T* grad_packed) {
  constexpr int kLastStage = kStageCount - 1;
  FieldInput<T> input;
  FieldCotangent<T> cotangent;
  cotangent.packed = grad_packed;
  for (auto next = tape.rbegin(); next != tape.rend();) {
    // Steps of different paths are independent, so one kernel call handles one step of each.
    const Step<T>* steps[kTileSize];
    double grad_stage_z[kTileSize][kStageCount];
    input.count = 0;
    for (unsigned used_lanes = 0; next != tape.rend() && !(used_lanes >> next->lane & 1); ++next) {
      const PathCotangent<T>& path = paths[next->lane];
      if (path.z == 0 && path.logdet == 0) continue;  // a masked or failed point
      used_lanes |= 1u << next->lane;
      const int p = input.count++;
      steps[p] = &*next;
      input.bias[p] = path.bias;
      cotangent.bias[p] = path.grad_bias;
      grad_stage_z[p][kLastStage] = path.z;
    }
    for (int j = kLastStage - 1; j >= 0 && input.count; --j) {
      for (int p = 0; p < input.count; ++p) {
        const Step<T>& step = *steps[p];
        const double dt = reverse ? -step.step_size : step.step_size;
        double sum = 0;
        for (int i = j + 1; i < kStageCount; ++i) sum += constants.a[i][j] * grad_stage_z[p][i];
        cotangent.velocity[p] = dt * sum;
        cotangent.slope[p] = dt * constants.a[kLastStage][j] * paths[step.lane].logdet;
        input.z[p] = step.z[j];
        input.t[p] =
            compute_stage_time(step.remaining_time, constants.c[j] * step.step_size, reverse);
      }
      field.kernels().compute_vjp(field.view(), input, scratch, cotangent);
      for (int p = 0; p < input.count; ++p) {
        paths[steps[p]->lane].z += grad_stage_z[p][j] = cotangent.z[p];
      }
    }
  }
}

}  // namespace ppfkit
