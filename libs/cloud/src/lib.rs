//! One interface to OpenStack and the host cloud.
