// Detects on images, or times the model, on the board's NPU.
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <opencv2/imgcodecs.hpp>
#include <opencv2/imgproc.hpp>
#include <utility>

#include "npu.hpp"
#include "postprocess.hpp"

namespace {

using Json = nlohmann::json;
using Clock = std::chrono::steady_clock;
constexpr int kWarmUpFrames = 10;

struct Frame {
  std::vector<Detection> detections;
  double letterbox_ms, inference_ms, decode_ms;
};

cv::Mat read_rgb(const std::string& path) {
  cv::Mat image = cv::imread(path, cv::IMREAD_COLOR);
  if (image.empty()) throw std::runtime_error(path + " is not a readable image.");
  cv::cvtColor(image, image, cv::COLOR_BGR2RGB);
  return image;
}

Frame run_frame(const Manifest& manifest, Npu& npu, const cv::Mat& image) {
  auto lap = [last = Clock::now()]() mutable {
    const auto start = std::exchange(last, Clock::now());
    return std::chrono::duration<double, std::milli>(last - start).count();
  };
  Frame frame;
  const Letterbox letterbox(image.size(), manifest);
  const cv::Mat pixels = letterbox.apply(image);
  frame.letterbox_ms = lap();
  const auto outputs = npu.infer(pixels);
  frame.inference_ms = lap();
  frame.detections = postprocess(manifest, outputs, letterbox);
  frame.decode_ms = lap();
  return frame;
}

void detect(const Manifest& manifest, Npu& npu, const std::string& path) {
  Json found = Json::array();
  for (const auto& [box, score, index] : run_frame(manifest, npu, read_rgb(path)).detections) {
    found.push_back({{"class", manifest.classes.at(index)},
                     {"score", score},
                     {"box", {box.x, box.y, box.br().x, box.br().y}}});
  }
  std::cout << Json{{"image", path}, {"detections", found}} << std::endl;
}

double percentile(std::vector<double> values, double share) {
  std::sort(values.begin(), values.end());
  return values[cvRound(share * (values.size() - 1))];
}

void benchmark(const Manifest& manifest, Npu& npu, int frames, const std::string& path) {
  if (frames < 1) throw std::runtime_error("--benchmark takes a number of frames, at least 1.");
  std::vector<cv::Mat> images;
  for (const auto& input : manifest.reference_inputs) images.push_back(read_rgb(input));
  std::vector<double> letterbox, inference, decode, total;
  for (int number = 0; number < kWarmUpFrames + frames; ++number) {
    const Frame frame = run_frame(manifest, npu, images[number % images.size()]);
    if (number < kWarmUpFrames) continue;
    letterbox.push_back(frame.letterbox_ms);
    inference.push_back(frame.inference_ms);
    decode.push_back(frame.decode_ms);
    total.push_back(frame.letterbox_ms + frame.inference_ms + frame.decode_ms);
  }
  std::string board = "unknown";
  std::ifstream board_file("/proc/device-tree/model");
  std::getline(board_file, board, '\0');
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const Json record{{"format", 1},
                    {"runner", "C++"},
                    {"sha256", manifest.sha256},
                    {"board", board},
                    {"runtime_version", npu.version()},
                    {"frames", frames},
                    {"letterbox_ms", percentile(letterbox, 0.5)},
                    {"inference_ms", percentile(inference, 0.5)},
                    {"decode_ms", percentile(decode, 0.5)},
                    {"frame_ms", percentile(total, 0.5)},
                    {"frame_p95_ms", percentile(total, 0.95)},
                    {"fps", 1000 * frames / std::accumulate(total.begin(), total.end(), 0.0)},
                    {"peak_memory_mb", usage.ru_maxrss / 1024.0},
                    {"model_memory_mb", npu.model_memory_mb()}};
  std::cout << record.dump(2) << std::endl;
  if (!(std::ofstream(path) << record.dump(2) << std::flush)) {
    throw std::runtime_error("Cannot write " + path);
  }
}

}  // namespace

int main(int count, char** given) {
  const std::vector<std::string> arguments(given + 1, given + count);
  if (arguments.size() < 2) {
    std::cerr << "Usage: detect DEPLOY_FOLDER IMAGE...\n"
                 "       detect DEPLOY_FOLDER --benchmark [FRAMES]\n";
    return 2;
  }
  try {
    const Manifest manifest = read_manifest(arguments[0]);
    Npu npu(manifest);
    if (arguments[1] == "--benchmark") {
      const int frames = arguments.size() > 2 ? std::atoi(arguments[2].c_str()) : 200;
      benchmark(manifest, npu, frames, arguments[0] + "/board-cpp.json");
    } else {
      for (size_t at = 1; at < arguments.size(); ++at) detect(manifest, npu, arguments[at]);
    }
  } catch (const std::exception& error) {
    std::cerr << "Error: " << error.what() << "\n";
    return 1;
  }
}
