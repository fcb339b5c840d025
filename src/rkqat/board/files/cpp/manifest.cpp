#include "manifest.hpp"

#include <fstream>
#include <nlohmann/json.hpp>

Manifest read_manifest(const std::string& folder) {
  const std::string path = folder + "/manifest.json";
  std::ifstream file(path);
  if (!file) throw std::runtime_error("Cannot read " + path);
  const auto json = nlohmann::json::parse(file);
  if (json.at("format") != 1) throw std::runtime_error(path + " is not in format 1.");

  Manifest manifest;
  manifest.model = folder + "/" + json.at("model").get<std::string>();
  json.at("sha256").get_to(manifest.sha256);
  json.at("toolkit_version").get_to(manifest.toolkit_version);
  json.at("classes").get_to(manifest.classes);
  json.at("input").at("width").get_to(manifest.size.width);
  json.at("input").at("height").get_to(manifest.size.height);
  json.at("letterbox").at("grey").get_to(manifest.grey);
  json.at("confidence").get_to(manifest.confidence);
  json.at("iou").get_to(manifest.iou);
  for (const auto& entry : json.at("outputs")) {
    const auto shape = entry.at("shape").get<std::vector<int>>();
    const int anchors = shape.at(2) * (shape.size() > 3 ? shape[3] : 1);
    manifest.outputs.push_back({entry.at("name"), entry.at("role"), entry.at("stride"),
                                entry.at("box_channels"), shape[1], anchors});
  }
  for (const auto& entry : json.at("references")) {
    manifest.reference_inputs.push_back(folder + "/" + entry.at("input").get<std::string>());
  }
  return manifest;
}
