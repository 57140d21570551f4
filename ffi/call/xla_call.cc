#include "ffi/call/xla_call.h"

#include <algorithm>
#include <vector>

#include "ffi/layout/reject.h"

namespace splitk {
namespace {

namespace ffi = xla::ffi;

DType DTypeOf(ffi::DataType type) {
#define SPLITK_MATCH(ours, bits, numpy, xla) \
  if (type == ffi::DataType::xla) return DType::ours;
  SPLITK_TYPES(SPLITK_MATCH)
#undef SPLITK_MATCH
  Reject("no kernel takes the element type ", static_cast<XLA_FFI_DataType>(type));
}

template <class T>
T Checked(const char* name, ffi::ErrorOr<T> value) {
  if (!value.has_value()) Reject("cannot read ", name, ": ", value.error().message());
  return *value;
}

template <class T>
T Attribute(const XlaAttrs& attrs, const char* name) {
  ffi::ErrorOr<T> value = attrs.get<T>(name);
  if (!value.has_value()) Reject("the attribute ", name, " is missing or mistyped: ", value.error().message());
  return *value;
}

// Deals the `axes` attribute out to the buffers, in order.
class Labeller {
 public:
  explicit Labeller(ffi::Span<const int64_t> axes) : axes_(axes) {}

  Array Next(const ffi::AnyBuffer& buffer) { return Next(buffer, DTypeOf(buffer.element_type())); }

  Array Next(const ffi::AnyBuffer& buffer, DType type) {
    const ffi::Span<const int64_t> shape = buffer.dimensions();
    if (shape.size() > axes_.size() - used_) Reject("axes has ", axes_.size(), " labels, too few for the arrays");
    const int64_t* labels = axes_.begin() + used_;
    used_ += shape.size();
    return {buffer.untyped_data(), type, {shape.begin(), shape.end()}, {labels, labels + shape.size()}};
  }

  void Finish() const {
    if (used_ != axes_.size()) Reject("axes has ", axes_.size(), " labels, but the arrays have ", used_, " axes");
  }

 private:
  ffi::Span<const int64_t> axes_;
  size_t used_ = 0;
};

// An option that is not required and is absent keeps its default.
void ReadOptions(const XlaAttrs& attrs, bool required, Call& call) {
  const auto read = [&]<class T>(const char* name, T& value) {
    if (required || attrs.contains(name)) value = Attribute<T>(attrs, name);
  };
  read("alpha", call.alpha);
  read("beta", call.beta);
  read("activation", call.activation);
  read("highest", call.highest);
  read("symmetric", call.symmetric);
  read("slices", call.slices);
  read("reduction", call.reduction);
  read("swizzle", call.swizzle);
  read("batch_invariant", call.batch_invariant);
}

Workspace WorkspaceOf(XlaRets rets) {
  const ffi::AnyBuffer workspace = *Checked("workspace", rets.get<ffi::AnyBuffer>(rets.size() - 1));
  const ffi::DataType type = workspace.element_type();
  if ((type != ffi::DataType::U8 && type != ffi::DataType::S8) || workspace.dimensions().size() != 1) {
    Reject("workspace must be a vector of bytes, not ", static_cast<XLA_FFI_DataType>(type), " of rank ",
           workspace.dimensions().size());
  }
  return {workspace.untyped_data(), workspace.dimensions()[0]};
}

XlaCall DecodeV1(Target target, XlaArgs args, XlaRets rets, XlaAttrs attrs) {
  const Kind kind = target == Target::kGemmV1     ? Kind::kGemm
                    : target == Target::kReduceV1 ? Kind::kReduce
                                                  : Kind::kPartials;
  XlaCall decoded;
  Call& call = decoded.call;
  call.kind = kind;
  ReadOptions(attrs, /*required=*/true, call);

  const int64_t optional = Attribute<int64_t>(attrs, "operands");
  if (optional < 0 || optional > 15) Reject("operands is ", optional, "; it must be 0 to 15");
  Role roles[kRoles] = {kA};
  size_t count = 1;
  if (kind != Kind::kReduce) roles[count++] = kB;
  for (Role role : {kAlpha, kBeta, kC, kBias}) {
    if (optional >> (role - kAlpha) & 1) roles[count++] = role;
  }
  const size_t results = kind == Kind::kGemm ? 2 : 1;
  if (args.size() != count || rets.size() != results) {
    Reject(NameOf(target), " with operands=", optional, " takes ", count, " operands and ", results, " results, not ",
           args.size(), " and ", rets.size());
  }

  Labeller labeller(Attribute<ffi::Span<const int64_t>>(attrs, "axes"));
  for (size_t i = 0; i < count; ++i) {
    call.arrays[roles[i]] = labeller.Next(Checked("an operand", args.get<ffi::AnyBuffer>(i)));
  }
  call.arrays[kOut] = labeller.Next(*Checked("out", rets.get<ffi::AnyBuffer>(0)));
  labeller.Finish();

  if (kind == Kind::kGemm) decoded.workspace = WorkspaceOf(rets);
  return decoded;
}

std::vector<std::string_view> Words(std::string_view text) {
  std::vector<std::string_view> words;
  while (!text.empty()) {
    words.push_back(text.substr(0, text.find(' ')));
    text.remove_prefix(std::min(words.back().size() + 1, text.size()));
  }
  return words;
}

// A later release may give any other name a meaning, so to pass one over could give a wrong result.
void RefuseOtherAttributes(const XlaAttrs& attrs) {
  constexpr std::string_view kKnown[] = {"operands",  "results", "axes",      "bits",        "a_type",
                                         "b_type",    "alpha",   "beta",      "activation",  "highest",
                                         "symmetric", "slices",  "reduction", "swizzle",     "batch_invariant",
                                         "a_block",   "b_block", "ragged",    "activations", "gated"};
  for (std::string_view name : attrs) {
    if (std::ranges::count(kKnown, name) == 0) Reject("this release does not implement the attribute ", name);
  }
}

std::optional<DType> TypeAttribute(const XlaAttrs& attrs, const char* name) {
  if (!attrs.contains(name)) return std::nullopt;
  const std::string_view value = Attribute<std::string_view>(attrs, name);
  const auto found = std::ranges::find(kTypeNames, value);
  if (found == std::end(kTypeNames)) Reject(name, " is \"", value, "\", which no kernel takes");
  return static_cast<DType>(found - kTypeNames);
}

std::optional<std::vector<int64_t>> ListAttribute(const XlaAttrs& attrs, const char* name) {
  if (!attrs.contains(name)) return std::nullopt;
  const auto values = Attribute<ffi::Span<const int64_t>>(attrs, name);
  return std::vector(values.begin(), values.end());
}

// Where the operand of this name goes.
Array& PlaceOf(Call& call, std::string_view name) {
  LoadArrays &a = call.loads[kA], &b = call.loads[kB];
  const std::pair<std::string_view, std::optional<Array>*> places[] = {{"a", &call.arrays[kA]},
                                                                       {"a_shift", &a.shift},
                                                                       {"a_weights", &a.weights},
                                                                       {"b", &call.arrays[kB]},
                                                                       {"b_shift", &b.shift},
                                                                       {"b_weights", &b.weights},
                                                                       {"alpha", &call.arrays[kAlpha]},
                                                                       {"beta", &call.arrays[kBeta]},
                                                                       {"c", &call.arrays[kC]},
                                                                       {"bias", &call.arrays[kBias]},
                                                                       {"a_scales", &a.scales},
                                                                       {"a_zeros", &a.zeros},
                                                                       {"b_scales", &b.scales},
                                                                       {"b_zeros", &b.zeros},
                                                                       {"group_sizes", &call.groups.sizes},
                                                                       {"group_offset", &call.groups.offset}};
  for (const auto& [known, place] : places) {
    if (name != known) continue;
    if (place->has_value()) Reject("operands has ", name, " twice");
    return place->emplace();
  }
  const std::pair<std::string_view, std::vector<Array>*> lists[] = {{"a.", &a.blocks}, {"b.", &b.blocks}};
  for (const auto& [prefix, list] : lists) {
    if (!name.starts_with(prefix)) continue;
    if (name.substr(prefix.size()) != std::to_string(list->size() + 1)) {
      Reject("operands has ", name, " where the next block is ", prefix, list->size() + 1);
    }
    return list->emplace_back();
  }
  Reject("this release does not implement the operand ", name);
}

// In a stacked call, a suffix names the product that an operand belongs to. They all have the first one's `a`.
Array& PlaceInStack(Call& call, std::string_view name) {
  for (size_t i = 0; i < call.later.size(); ++i) {
    const std::string suffix = std::string(".").append(std::to_string(i + 1));
    if (!name.ends_with(suffix)) continue;
    const std::string_view own = name.substr(0, name.size() - suffix.size());
    if (own == "a" || own.starts_with("a_")) Reject("the products of a stacked call share a, so there is no ", name);
    return PlaceOf(call.later[i], own);
  }
  return PlaceOf(call, name);
}

// Adds a product like the first for each result after the first.
void AddProducts(const XlaAttrs& attrs, Call& call) {
  const std::string_view results = Attribute<std::string_view>(attrs, "results");
  const size_t later = std::clamp<size_t>(Words(results).size(), 2, kMaxBlocks + 1) - 2;
  std::string expected = "out";
  for (size_t i = 1; i <= later; ++i) expected.append(" out.").append(std::to_string(i));
  if (results != expected.append(" workspace")) {
    Reject("this release does not implement the results \"", results, "\", but only \"", expected, "\"");
  }
  call.later = std::vector(later, call);
  call.gated = attrs.contains("gated") && Attribute<bool>(attrs, "gated");
  if (const auto activations = ListAttribute(attrs, "activations")) {
    if (activations->size() != later + 1)
      Reject("activations has ", activations->size(), " entries for ", later + 1, " results");
    for (size_t i = 0; i <= later; ++i) (i == 0 ? call : call.later[i - 1]).activation = (*activations)[i];
  }
}

// Turns each complex row of a block into two real ones, which moves no data if the rows are innermost.
void DoubleRows(std::string_view name, Array& array) {
  const bool block = name == "a" || name == "b" || name.find('.') == 1;
  if (!block) Reject(name, " is complex, which only the blocks of a and b may be");
  const Label rows = name[0] == 'a' ? kLabelM : kLabelN;
  const size_t axis = std::ranges::find(array.axes, rows) - array.axes.begin();
  const auto is_one = [](int64_t size) { return size == 1; };
  if (axis == array.axes.size() ||
      (array.shape[axis] != 1 && !std::all_of(array.shape.begin() + axis + 1, array.shape.end(), is_one))) {
    Reject(name, " is complex, so its innermost axis must be ", rows == kLabelM ? "M" : "N");
  }
  for (std::vector<int64_t>* values : {&array.shape, &array.axes}) {
    std::rotate(values->begin() + axis, values->begin() + axis + 1, values->end());
  }
  array.shape.back() = 2 * std::min(array.shape.back(), kMaxExtent);  // Describe refuses what is cut short here.
}

XlaCall DecodeV2(XlaArgs args, XlaRets rets, XlaAttrs attrs) {
  XlaCall decoded;
  Call& call = decoded.call;
  RefuseOtherAttributes(attrs);
  ReadOptions(attrs, /*required=*/false, call);
  call.loads[kA].type = TypeAttribute(attrs, "a_type");
  call.loads[kB].type = TypeAttribute(attrs, "b_type");
  call.loads[kA].block = ListAttribute(attrs, "a_block");
  call.loads[kB].block = ListAttribute(attrs, "b_block");
  if (attrs.contains("ragged")) call.groups.label = Attribute<int64_t>(attrs, "ragged");
  AddProducts(attrs, call);

  const size_t results = call.later.size() + 2;
  const std::vector<std::string_view> names = Words(Attribute<std::string_view>(attrs, "operands"));
  const auto bits = Attribute<ffi::Span<const int64_t>>(attrs, "bits");
  if (args.size() != names.size() || bits.size() != names.size() || rets.size() != results) {
    Reject("the call names ", names.size(), " operands and ", results, " results, but has ", args.size(), " operands, ",
           bits.size(), " entries in bits and ", rets.size(), " results");
  }

  Labeller labeller(Attribute<ffi::Span<const int64_t>>(attrs, "axes"));
  for (size_t i = 0; i < names.size(); ++i) {
    Array& array = PlaceInStack(call, names[i]);
    const ffi::AnyBuffer buffer = Checked("an operand", args.get<ffi::AnyBuffer>(i));
    const ffi::DataType type = buffer.element_type();
    const bool complex = type == ffi::DataType::C64 || type == ffi::DataType::C128;
    array = labeller.Next(buffer, !complex ? DTypeOf(type) : type == ffi::DataType::C64 ? DType::kF32 : DType::kF64);
    if (complex && !call.later.empty()) Reject(names[i], " is complex, which no operand of a stacked call may be");
    if (complex) DoubleRows(names[i], array);
    if (const int width = BitsOf(array.dtype) * (complex ? 2 : 1); bits[i] != width) {
      Reject("this release does not implement packed elements: bits is ", bits[i], " for ", names[i],
             ", whose type has ", width);
    }
  }
  call.arrays[kOut] = labeller.Next(*Checked("out", rets.get<ffi::AnyBuffer>(0)));
  for (size_t i = 0; i < call.later.size(); ++i) {
    Call& later = call.later[i];
    later.arrays[kA] = call.arrays[kA], later.loads[kA] = call.loads[kA];
    later.arrays[kOut] = labeller.Next(*Checked("a result", rets.get<ffi::AnyBuffer>(i + 1)));
  }
  labeller.Finish();
  decoded.workspace = WorkspaceOf(rets);
  return decoded;
}

}  // namespace

XlaCall Decode(Target target, XlaArgs args, XlaRets rets, XlaAttrs attrs) {
  return target == Target::kGemmV2 ? DecodeV2(args, rets, attrs) : DecodeV1(target, args, rets, attrs);
}

}  // namespace splitk
