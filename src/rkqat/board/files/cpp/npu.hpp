// The board's NPU, through librknnrt.
#pragma once

#include <rknn_api.h>

#include "manifest.hpp"

class Npu {
 public:
  // Refuses a runtime older than the toolkit, and a model unlike the manifest's.
  explicit Npu(const Manifest& manifest);

  // Takes letterboxed uint8 RGB. The outputs hold until the next call.
  std::vector<const float*> infer(const cv::Mat& pixels);
  const std::string& version() const { return version_; }
  double model_memory_mb();

 private:
  struct Context {
    rknn_context handle = 0;
    Context() = default;
    Context(const Context&) = delete;
    ~Context() {
      if (handle) rknn_destroy(handle);
    }
  };

  template <typename Answer>
  Answer query(rknn_query_cmd question, Answer answer = {});

  Context context_;
  std::string version_;
  std::vector<std::vector<float>> buffers_;
};
