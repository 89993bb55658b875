// SPDX-License-Identifier: MIT
// A command line of long options and plain words. All its errors are std::invalid_argument.
#pragma once

#include <getopt.h>

#include <charconv>

#include "safetensors.hpp"

namespace checkpoint {

inline int whole_number(const std::string& what, const std::string& text, int least, int most) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size() || value < least || value > most)
    throw std::invalid_argument(what + " is a whole number from " + std::to_string(least) + " to " +
                                std::to_string(most) + ", not " + printable(text));
  return value;
}

class Arguments {
 public:
  std::vector<std::string> words;

  Arguments(int argc, char** argv, std::initializer_list<const char*> flags,
            std::initializer_list<const char*> with_values) {
    std::vector<option> known;
    for (const char* name : flags) known.push_back({name, no_argument, nullptr, 0});
    for (const char* name : with_values) known.push_back({name, required_argument, nullptr, 0});
    known.push_back({});
    for (int code = 0, index = 0; (code = getopt_long(argc, argv, "-:h", known.data(), &index)) != -1;) {
      if (code == ':') throw std::invalid_argument(printable(argv[optind - 1]) + " needs a value");
      if (code == '?')
        throw std::invalid_argument(
            "unexpected option " +
            printable(optopt != 0 ? std::string{'-', static_cast<char>(optopt)} : argv[optind - 1]));
      if (code == 1) words.emplace_back(optarg);
      if (code == 'h') given_["help"];
      if (code == 0) given_[known[static_cast<std::size_t>(index)].name] = optarg != nullptr ? optarg : "";
    }
    words.insert(words.end(), argv + optind, argv + argc);
  }

  bool has(const std::string& name) const { return given_.contains(name); }
  /// Empty if it was not given.
  std::string text(const std::string& name) const { return has(name) ? given_.at(name) : ""; }
  /// From 1 to `most`, or `otherwise` if it was not given.
  int number(const std::string& name, int otherwise, int most = 1 << 30) const {
    return has(name) ? whole_number("--" + name, text(name), 1, most) : otherwise;
  }

 private:
  std::map<std::string, std::string> given_;
};

}  // namespace checkpoint
