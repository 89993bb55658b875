// SPDX-License-Identifier: MIT
// Reads and checks the header of a safetensors file: an 8-byte length, that much JSON, and then the tensors'
// bytes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

namespace checkpoint {

/// The format's own limit.
inline constexpr std::uint64_t most_header_bytes = 100'000'000;

struct TensorInfo {
  std::string name;
  std::string dtype;
  std::vector<std::int64_t> shape;
  std::int64_t element_bytes = 0;  ///< 0 if an element is smaller than a byte
  std::int64_t offset = 0;         ///< in the file
  std::int64_t bytes = 0;
};

/// A name from a file, made safe to print.
inline std::string printable(const std::string& name) {
  return nlohmann::json(name.substr(0, 120)).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

/// Where the tensors' bytes start in a file with this header.
inline std::int64_t data_start_after(const std::string& header) { return 8 + std::ssize(header); }

/// What a file with this header starts with.
inline std::string with_length(const std::string& header) {
  std::string start;
  for (int i = 0; i < 8; ++i) start += static_cast<char>(header.size() >> 8 * i & 255);
  return start + header;
}

/// Padded so that the tensors start at a multiple of 8.
inline std::string header_text(const nlohmann::json& header) {
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  if (text.size() > most_header_bytes)
    throw std::runtime_error("a header would pass the format's size limit");
  return text;
}

namespace detail {

using Json = nlohmann::json;

inline void require(bool holds, const std::string& otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

inline std::vector<std::int64_t> read_sizes(const Json& entry, const char* field) {
  const std::string complaint =
      std::string("its \"") + field + "\" is not a list of whole numbers from 0 to 2^62";
  require(entry.contains(field) && entry[field].is_array(), complaint);
  std::vector<std::int64_t> sizes;
  for (const Json& size : entry[field]) {
    require(size.is_number_unsigned() && size.get<std::uint64_t>() <= std::uint64_t{1} << 62, complaint);
    sizes.push_back(size.get<std::int64_t>());
  }
  return sizes;
}

inline TensorInfo read_entry(const std::string& name, const Json& entry) {
  static const std::map<std::string, std::int64_t> widths{
      {"BOOL", 1},    {"U8", 1},          {"I8", 1},          {"F8_E4M3", 1}, {"F8_E5M2", 1},
      {"F8_E8M0", 1}, {"F8_E4M3FNUZ", 1}, {"F8_E5M2FNUZ", 1}, {"U16", 2},     {"I16", 2},
      {"F16", 2},     {"BF16", 2},        {"U32", 4},         {"I32", 4},     {"F32", 4},
      {"U64", 8},     {"I64", 8},         {"F64", 8},         {"C64", 8}};
  require(entry.is_object() && entry.contains("dtype") && entry["dtype"].is_string(), "it has no \"dtype\"");
  TensorInfo tensor{name, entry["dtype"].get<std::string>(), read_sizes(entry, "shape")};
  static const std::map<std::string, std::int64_t> packed_bits{{"F4", 4}, {"F6_E2M3", 6}, {"F6_E3M2", 6}};
  const bool is_packed = packed_bits.contains(tensor.dtype);
  require(is_packed || widths.contains(tensor.dtype), "its dtype " + printable(tensor.dtype) + " is unknown");
  tensor.element_bytes = is_packed ? 0 : widths.at(tensor.dtype);

  std::int64_t bytes = is_packed ? packed_bits.at(tensor.dtype) : tensor.element_bytes;
  for (const std::int64_t extent : tensor.shape) {
    require(extent == 0 || bytes <= (std::int64_t{1} << 62) / extent,
            "its shape is too large for 64-bit offsets");
    bytes *= std::max<std::int64_t>(extent, 1);
  }
  tensor.bytes = std::ranges::count(tensor.shape, 0) > 0 ? 0 : bytes;
  if (is_packed) {
    require(tensor.bytes % 8 == 0, "its elements do not fill whole bytes");
    tensor.bytes /= 8;
  }

  const std::vector<std::int64_t> offsets = read_sizes(entry, "data_offsets");
  require(offsets.size() == 2 && offsets[0] <= offsets[1], "its \"data_offsets\" are not a start and an end");
  require(offsets[1] - offsets[0] == tensor.bytes,
          "its shape and dtype need " + std::to_string(tensor.bytes) + " bytes, but its offsets span " +
              std::to_string(offsets[1] - offsets[0]));
  tensor.offset = offsets[0];
  return tensor;
}

/// A first pass that builds nothing, so that a hostile header costs neither stack nor memory.
class Outline : public nlohmann::json_sax<Json> {
 public:
  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(number_integer_t) override { return true; }
  bool number_unsigned(number_unsigned_t) override { return true; }
  bool number_float(number_float_t, const string_t&) override { return true; }
  bool string(string_t&) override { return true; }
  bool binary(binary_t&) override { return true; }
  bool start_object(std::size_t) override { return enter(); }
  bool start_array(std::size_t) override { return enter(); }
  bool end_object() override { return --depth_ >= 0; }
  bool end_array() override { return --depth_ >= 0; }
  bool key(string_t& name) override {
    if (depth_ == 1 && !names_.insert(name).second)
      throw std::runtime_error("its header lists " + printable(name) + " twice");
    return true;
  }
  bool parse_error(std::size_t position, const std::string&, const Json::exception&) override {
    throw std::runtime_error("its header is not valid JSON, at byte " + std::to_string(position) + " of it");
  }

 private:
  bool enter() {
    require(++depth_ <= 8, "its header nests more deeply than a safetensors header can");
    return true;
  }

  int depth_ = 0;
  std::set<std::string> names_;
};

}  // namespace detail

/// The header byte for byte, and not yet checked.
inline std::string read_header_text(const std::filesystem::path& path) {
  using detail::require;
  std::error_code error;
  const bool is_regular = std::filesystem::is_regular_file(path, error);
  require(is_regular, error ? error.message() : "it is not a regular file");
  const std::uint64_t file_bytes = std::filesystem::file_size(path);
  std::ifstream file(path, std::ios::binary);
  require(file.is_open(), "it cannot be opened");
  unsigned char start[8] = {};
  require(static_cast<bool>(file.read(reinterpret_cast<char*>(start), 8)),
          "it is cut off: it has only " + std::to_string(file_bytes) + " bytes");
  const std::string magic(std::begin(start), std::end(start));
  require(magic != "version ", "it is a Git LFS pointer, not the weights. Run `git lfs pull`");
  require(!magic.starts_with("PK\3\4"),
          "it is a zip archive, such as a PyTorch .bin checkpoint, not a safetensors file");
  std::uint64_t length = 0;
  for (int i = 7; i >= 0; --i) length = length << 8 | start[i];
  require(length <= most_header_bytes, "its header claims " + std::to_string(length) +
                                           " bytes, past the limit of " + std::to_string(most_header_bytes) +
                                           ". Is it a safetensors file?");
  require(length <= file_bytes - 8, "it is cut off: its header claims " + std::to_string(length) +
                                        " bytes, but only " + std::to_string(file_bytes - 8) + " follow");
  std::string text(length, ' ');
  require(static_cast<bool>(file.read(text.data(), static_cast<std::streamsize>(length))),
          "its header cannot be read");
  return text;
}

/// The size of a file that is yet to be written.
inline constexpr std::uint64_t any_size = INT64_MAX;

/// A header's tensors, in the order of their bytes.
/// @throws std::runtime_error with the cause, unless they cover the rest of a file of that size exactly.
inline std::vector<TensorInfo> parse_header(const std::string& text, std::uint64_t file_bytes) {
  using detail::require;
  require(text.find('\0') == std::string::npos, "its header is not valid JSON: it has a zero byte");
  detail::Outline outline;
  detail::Json::sax_parse(text, &outline);
  const auto header = detail::Json::parse(text);
  require(header.is_object(), "its header is not a JSON object");

  std::vector<TensorInfo> tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    try {
      tensors.push_back(detail::read_entry(name, entry));
    } catch (const std::runtime_error& cause) {
      throw std::runtime_error("tensor " + printable(name) + ": " + cause.what());
    }
  }
  std::ranges::sort(tensors, {},
                    [](const TensorInfo& tensor) { return std::pair(tensor.offset, tensor.bytes); });

  const std::int64_t data_start = data_start_after(text);
  const auto data_bytes = static_cast<std::int64_t>(file_bytes) - data_start;
  std::int64_t covered = 0;
  for (TensorInfo& tensor : tensors) {
    if (tensor.offset != covered)
      throw std::runtime_error(
          "tensor " + printable(tensor.name) +
          (tensor.offset < covered ? " overlaps the one before it" : " leaves a gap before it"));
    covered += tensor.bytes;
    if (covered > data_bytes)
      throw std::runtime_error("it is cut off: tensor " + printable(tensor.name) + " ends at byte " +
                               std::to_string(data_start + covered) + ", but the file has " +
                               std::to_string(data_start + data_bytes));
    tensor.offset += data_start;
  }
  require(file_bytes == any_size || covered == data_bytes,
          "it has " + std::to_string(data_bytes - covered) + " bytes after its last tensor");
  return tensors;
}

/// The tensors of a file whose elements are all whole bytes.
inline std::vector<TensorInfo> read_header(const std::filesystem::path& path) {
  const std::string text = read_header_text(path);
  std::vector<TensorInfo> tensors = parse_header(text, std::filesystem::file_size(path));
  detail::require(!tensors.empty(), "it holds no tensors");
  for (const TensorInfo& tensor : tensors)
    detail::require(tensor.element_bytes > 0,
                    "tensor " + printable(tensor.name) + ": its elements are smaller than a byte");
  return tensors;
}

}  // namespace checkpoint
