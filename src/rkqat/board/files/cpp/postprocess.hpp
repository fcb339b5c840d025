// Letterbox, decode and NMS. They give what the Python runner's do.
#pragma once

#include "manifest.hpp"

struct Detection {
  cv::Rect2d box;
  float score;
  int class_index;
};

// Scales an image to fit the model's input, keeping its shape, and centres it on grey.
class Letterbox {
 public:
  Letterbox(cv::Size original, const Manifest& manifest);
  cv::Mat apply(const cv::Mat& image) const;
  cv::Rect2d box_out(const cv::Rect2d& box) const;

 private:
  cv::Size original_, target_;
  cv::Rect area_;
  int grey_;
};

// `outputs` are floats by channel and anchor, in the manifest's order. The boxes come best first,
// in the pixels of the original image.
std::vector<Detection> postprocess(const Manifest& manifest,
                                   const std::vector<const float*>& outputs,
                                   const Letterbox& letterbox);
