#include "ffi/call/xla_call.h"

#include "ffi/layout/reject.h"

namespace splitk {
namespace {

namespace ffi = xla::ffi;

DType DTypeOf(ffi::DataType type) {
#define SPLITK_MATCH(ours, bytes, numpy, xla) \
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

  Array Next(const ffi::AnyBuffer& buffer) {
    const ffi::Span<const int64_t> shape = buffer.dimensions();
    if (shape.size() > axes_.size() - used_) Reject("axes has ", axes_.size(), " labels, too few for the arrays");
    const int64_t* labels = axes_.begin() + used_;
    used_ += shape.size();
    return {buffer.untyped_data(),
            DTypeOf(buffer.element_type()),
            {shape.begin(), shape.end()},
            {labels, labels + shape.size()}};
  }

  void Finish() const {
    if (used_ != axes_.size()) Reject("axes has ", axes_.size(), " labels, but the arrays have ", used_, " axes");
  }

 private:
  ffi::Span<const int64_t> axes_;
  size_t used_ = 0;
};

}  // namespace

XlaCall Decode(Kind kind, XlaArgs args, XlaRets rets, XlaAttrs attrs) {
  XlaCall decoded;
  Call& call = decoded.call;
  call.kind = kind;
  call.alpha = Attribute<double>(attrs, "alpha");
  call.beta = Attribute<double>(attrs, "beta");
  call.activation = Attribute<int64_t>(attrs, "activation");
  call.highest = Attribute<bool>(attrs, "highest");
  call.symmetric = Attribute<bool>(attrs, "symmetric");
  call.slices = Attribute<int64_t>(attrs, "slices");
  call.reduction = Attribute<int64_t>(attrs, "reduction");
  call.swizzle = Attribute<int64_t>(attrs, "swizzle");
  call.batch_invariant = Attribute<bool>(attrs, "batch_invariant");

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
    Reject(TargetName(kind), " with operands=", optional, " takes ", count, " operands and ", results, " results, not ",
           args.size(), " and ", rets.size());
  }

  Labeller labeller(Attribute<ffi::Span<const int64_t>>(attrs, "axes"));
  for (size_t i = 0; i < count; ++i) {
    call.arrays[roles[i]] = labeller.Next(Checked("an operand", args.get<ffi::AnyBuffer>(i)));
  }
  call.arrays[kOut] = labeller.Next(*Checked("out", rets.get<ffi::AnyBuffer>(0)));
  labeller.Finish();

  if (kind == Kind::kGemm) {
    const ffi::AnyBuffer workspace = *Checked("workspace", rets.get<ffi::AnyBuffer>(1));
    const ffi::DataType type = workspace.element_type();
    if ((type != ffi::DataType::U8 && type != ffi::DataType::S8) || workspace.dimensions().size() != 1) {
      Reject("workspace must be a vector of bytes, not ", static_cast<XLA_FFI_DataType>(type), " of rank ",
             workspace.dimensions().size());
    }
    decoded.workspace = {workspace.untyped_data(), workspace.dimensions()[0]};
  }
  return decoded;
}

}  // namespace splitk
