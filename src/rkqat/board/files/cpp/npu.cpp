#include "npu.hpp"

#include <array>
#include <cstdio>

namespace {

void require(int status, const std::string& call) {
  if (status < RKNN_SUCC) throw std::runtime_error(call + " returned " + std::to_string(status));
}

std::array<int, 3> numbers(const std::string& version) {
  std::array<int, 3> parts{};
  std::sscanf(version.c_str(), "%d.%d.%d", &parts[0], &parts[1], &parts[2]);
  return parts;
}

}  // namespace

template <typename Answer>
Answer Npu::query(rknn_query_cmd question, Answer answer) {
  require(rknn_query(context_.handle, question, &answer, sizeof answer), "rknn_query");
  return answer;
}

Npu::Npu(const Manifest& manifest) {
  std::string path = manifest.model;
  // With a size of 0, the model is given by its path.
  require(rknn_init(&context_.handle, path.data(), 0, 0, nullptr), "rknn_init for " + path);

  version_ = query<rknn_sdk_version>(RKNN_QUERY_SDK_VERSION).api_version;
  version_ = version_.substr(0, version_.find(' '));
  if (numbers(version_) < numbers(manifest.toolkit_version)) {
    throw std::runtime_error("librknnrt is " + version_ + ", but the model needs " +
                             manifest.toolkit_version + " or newer.");
  }

  const std::runtime_error mismatch(path + " does not have the manifest's outputs.");
  if (query<rknn_input_output_num>(RKNN_QUERY_IN_OUT_NUM).n_output != manifest.outputs.size()) {
    throw mismatch;
  }
  for (const Output& output : manifest.outputs) {
    rknn_tensor_attr tensor{};
    tensor.index = buffers_.size();
    buffers_.emplace_back(size_t(output.channels) * output.anchors);
    tensor = query(RKNN_QUERY_OUTPUT_ATTR, tensor);
    if (tensor.name != output.name || tensor.n_elems != buffers_.back().size()) throw mismatch;
  }
}

std::vector<const float*> Npu::infer(const cv::Mat& pixels) {
  rknn_input input{};
  input.buf = pixels.data;
  input.size = pixels.total() * pixels.elemSize();
  input.type = RKNN_TENSOR_UINT8;
  input.fmt = RKNN_TENSOR_NHWC;
  require(rknn_inputs_set(context_.handle, 1, &input), "rknn_inputs_set");
  require(rknn_run(context_.handle, nullptr), "rknn_run");

  std::vector<rknn_output> outputs(buffers_.size());
  std::vector<const float*> values;
  for (size_t index = 0; index < outputs.size(); ++index) {
    rknn_output& output = outputs[index];
    output.index = index;
    output.want_float = output.is_prealloc = 1;
    output.buf = buffers_[index].data();
    output.size = buffers_[index].size() * sizeof(float);
    values.push_back(buffers_[index].data());
  }
  require(rknn_outputs_get(context_.handle, outputs.size(), outputs.data(), nullptr),
          "rknn_outputs_get");
  require(rknn_outputs_release(context_.handle, outputs.size(), outputs.data()),
          "rknn_outputs_release");
  return values;
}

double Npu::model_memory_mb() {
  const auto sizes = query<rknn_mem_size>(RKNN_QUERY_MEM_SIZE);
  return (double(sizes.total_weight_size) + sizes.total_internal_size) / (1 << 20);
}
