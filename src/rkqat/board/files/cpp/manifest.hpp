// A deploy folder's manifest.json.
#pragma once

#include <opencv2/core.hpp>
#include <string>
#include <vector>

struct Output {
  std::string name, role;
  int stride;        // 0 for an output that holds the anchors of all strides
  int box_channels;  // in an output that holds both, those before the classes
  int channels, anchors;
};

struct Manifest {
  std::string model, sha256, toolkit_version;
  std::vector<std::string> classes, reference_inputs;
  std::vector<Output> outputs;
  cv::Size size;
  int grey;
  float confidence;
  double iou;
};

// Paths in the result include `folder`.
Manifest read_manifest(const std::string& folder);
