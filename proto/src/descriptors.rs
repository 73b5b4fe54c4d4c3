//! What the proto files say beside the shapes: their comments, and Fairlead's own options.

use prost_reflect::{DescriptorPool, DynamicMessage, FileDescriptor, MethodDescriptor, Value};

use crate::v1::Role;

/// The comment above the element at `path`, in one line.
pub fn comment(file: &FileDescriptor, path: &[i32]) -> String {
    let mut locations = file.file_descriptor_proto().source_code_info.iter().flat_map(|info| &info.location);
    let text = locations.find(|location| location.path == path).map_or("", |location| location.leading_comments());
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// The least role that may call it. Unspecified admits nobody.
pub fn role(method: &MethodDescriptor) -> Role {
    let number = option(method.parent_pool(), &method.options(), "role").and_then(|role| role.as_enum_number());
    number.and_then(|number| number.try_into().ok()).unwrap_or_default()
}

/// One of `options.proto`, if it is set.
pub fn option(pool: &DescriptorPool, options: &DynamicMessage, name: &str) -> Option<Value> {
    let extension = pool.get_extension_by_name(&format!("fairlead.v1.{name}"))?;
    options.has_extension(&extension).then(|| options.get_extension(&extension).into_owned())
}
