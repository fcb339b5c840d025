// Usage: replay DEPLOY_FOLDER IMAGE LETTERBOXED_PNG OUTPUTS. OUTPUTS holds each output's floats.
#include <fstream>
#include <iostream>
#include <opencv2/imgcodecs.hpp>

#include "postprocess.hpp"

int main(int, char** arguments) {
  const Manifest manifest = read_manifest(arguments[1]);
  const cv::Mat image = cv::imread(arguments[2]);
  const Letterbox letterbox(image.size(), manifest);
  cv::imwrite(arguments[3], letterbox.apply(image));

  std::ifstream file(arguments[4], std::ios::binary);
  std::vector<std::vector<float>> buffers;
  std::vector<const float*> outputs;
  for (const Output& output : manifest.outputs) {
    auto& buffer = buffers.emplace_back(output.channels * output.anchors);
    file.read(reinterpret_cast<char*>(buffer.data()), buffer.size() * sizeof(float));
    outputs.push_back(buffer.data());
  }
  for (const auto& [box, score, index] : postprocess(manifest, outputs, letterbox)) {
    std::cout << box.x << ' ' << box.y << ' ' << box.br().x << ' ' << box.br().y << ' ' << score
              << ' ' << index << '\n';
  }
}
