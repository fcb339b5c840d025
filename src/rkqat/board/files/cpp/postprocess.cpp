#include "postprocess.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <opencv2/imgproc.hpp>

namespace {

constexpr size_t kMostCandidates = 30000, kMostBoxes = 300;

// The boxes and scores of one stride, each by channel and anchor.
struct Level {
  const float *boxes = nullptr, *scores = nullptr;
  int box_channels = 0, classes = 0, anchors = 0;
  bool score_logits = false;
  cv::Size2d box_unit{1, 1};
};

std::map<int, Level> levels_by_stride(const Manifest& manifest,
                                      const std::vector<const float*>& values) {
  std::map<int, Level> levels;
  for (size_t index = 0; index < manifest.outputs.size(); ++index) {
    const Output& output = manifest.outputs[index];
    const std::string& role = output.role;
    if (role == "score_sum") continue;
    Level& level = levels[output.stride];
    level.anchors = output.anchors;
    const bool only_boxes = role == "box_logits" || role == "boxes" || role == "box_fractions";
    if (only_boxes || output.box_channels) {
      level.boxes = values.at(index);
      level.box_channels = only_boxes ? output.channels : output.box_channels;
      if (role == "box_fractions" || role == "decoded_fractions") level.box_unit = manifest.size;
    }
    if (!only_boxes) {
      level.scores = values.at(index) + size_t(output.box_channels) * output.anchors;
      level.classes = output.channels - output.box_channels;
      level.score_logits = role == "score_logits" || role == "logits";
    }
  }
  return levels;
}

// The mean of a side's bins, weighted by their softmax.
double distance(const float* logits, int bins, size_t step) {
  float top = logits[0];
  for (int bin = 1; bin < bins; ++bin) top = std::max(top, logits[bin * step]);
  double total = 0, weighted = 0;
  for (int bin = 0; bin < bins; ++bin) {
    const double odds = std::exp(logits[bin * step] - top);
    total += odds;
    weighted += odds * bin;
  }
  return weighted / total;
}

cv::Rect2d box_at(const Level& level, int stride, int anchor, int input_width) {
  const int bins = level.box_channels / 4;
  double v[4];
  for (int side = 0; side < 4; ++side) {
    const float* first = level.boxes + size_t(side) * bins * level.anchors + anchor;
    v[side] = stride ? distance(first, bins, level.anchors) * stride : *first;
  }
  if (!stride) {
    const double x_unit = level.box_unit.width, y_unit = level.box_unit.height;
    return {(v[0] - v[2] / 2) * x_unit, (v[1] - v[3] / 2) * y_unit, v[2] * x_unit, v[3] * y_unit};
  }
  const int columns = input_width / stride;
  const double x = (anchor % columns + 0.5) * stride, y = (anchor / columns + 0.5) * stride;
  return {x - v[0], y - v[1], v[0] + v[2], v[1] + v[3]};
}

std::vector<Detection> decode(const Manifest& manifest, const std::vector<const float*>& values) {
  std::vector<Detection> found;
  const float confidence = manifest.confidence;
  for (const auto& [stride, level] : levels_by_stride(manifest, values)) {
    const float least = level.score_logits ? std::log(confidence / (1 - confidence)) : confidence;
    // Read in memory order, then sorted by anchor, so that equal scores rank as in Python.
    std::vector<std::pair<int, int>> hits;
    for (int index = 0; index < level.classes; ++index) {
      const float* row = level.scores + size_t(index) * level.anchors;
      for (int anchor = 0; anchor < level.anchors; ++anchor) {
        if (row[anchor] > least) hits.emplace_back(anchor, index);
      }
    }
    std::sort(hits.begin(), hits.end());
    for (const auto& [anchor, index] : hits) {
      const float value = level.scores[size_t(index) * level.anchors + anchor];
      const cv::Rect2d box = box_at(level, stride, anchor, manifest.size.width);
      if (!std::isfinite(box.x + box.y + box.width + box.height)) continue;
      found.push_back({box, level.score_logits ? 1 / (1 + std::exp(-value)) : value, index});
    }
  }
  return found;
}

std::vector<Detection> suppress(std::vector<Detection> candidates, double iou) {
  std::stable_sort(candidates.begin(), candidates.end(),
                   [](const Detection& a, const Detection& b) { return a.score > b.score; });
  candidates.resize(std::min(candidates.size(), kMostCandidates));
  std::vector<Detection> kept;
  for (const Detection& candidate : candidates) {
    const auto covers = [&](const Detection& better) {
      return better.class_index == candidate.class_index &&
             1 - cv::jaccardDistance(better.box, candidate.box) > iou;
    };
    if (std::none_of(kept.begin(), kept.end(), covers)) kept.push_back(candidate);
    if (kept.size() == kMostBoxes) break;
  }
  return kept;
}

}  // namespace

Letterbox::Letterbox(cv::Size original, const Manifest& manifest)
    : original_(original), target_(manifest.size), grey_(manifest.grey) {
  const double gain =
      std::min(double(target_.height) / original.height, double(target_.width) / original.width);
  // cvRound sends halves to the even side, as Python's round does.
  const int width = std::max(cvRound(original.width * gain), 1);
  const int height = std::max(cvRound(original.height * gain), 1);
  area_ = {(target_.width - width) / 2, (target_.height - height) / 2, width, height};
}

cv::Mat Letterbox::apply(const cv::Mat& image) const {
  cv::Mat canvas(target_, CV_8UC3, cv::Scalar::all(grey_));
  cv::Mat inside = canvas(area_);
  cv::resize(image, inside, area_.size());
  return canvas;
}

cv::Rect2d Letterbox::box_out(const cv::Rect2d& box) const {
  const auto out = [&](cv::Point2d point) {
    const double width = original_.width, height = original_.height;
    return cv::Point2d(std::clamp((point.x - area_.x) * width / area_.width, 0.0, width),
                       std::clamp((point.y - area_.y) * height / area_.height, 0.0, height));
  };
  return {out(box.tl()), out(box.br())};
}

std::vector<Detection> postprocess(const Manifest& manifest,
                                   const std::vector<const float*>& outputs,
                                   const Letterbox& letterbox) {
  auto detections = suppress(decode(manifest, outputs), manifest.iou);
  for (Detection& detection : detections) detection.box = letterbox.box_out(detection.box);
  return detections;
}
