//! Hudi's bucket index. It hashes the text of the record key as Java does, quirks included.

pub fn bucket_of(record_key: &str, buckets: u32) -> u32 {
    let string_hash =
        |text: &str| text.encode_utf16().fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    let mut hash = 1i32;
    hashed_values(record_key, |value| hash = hash.wrapping_mul(31).wrapping_add(string_hash(value)));
    (hash & i32::MAX) as u32 % buckets
}

/// Hudi takes a key with a comma and a colon for `field:value` pairs, whatever it was made from.
/// A value ends at the last comma before the next colon that has one.
fn hashed_values(key: &str, mut each: impl FnMut(&str)) {
    if !key.contains(',') || !key.contains(':') {
        return each(key);
    }
    let mut rest = key;
    while let Some((_, after)) = rest.split_once(':') {
        let end = after.match_indices(':').find_map(|(colon, _)| after[..colon].rfind(','));
        let value = &after[..end.unwrap_or(after.len())];
        each(if value == "__null__" || value == "__empty__" { "" } else { value });
        rest = end.map_or("", |comma| &after[comma + 1..]);
    }
}

pub fn bucket_of_file(file_id: &str) -> Option<u32> {
    file_id.get(..8)?.parse().ok()
}

/// The same id on every worker and every attempt, so that a bucket never gets two file groups.
pub fn file_id_of(bucket: u32) -> String {
    format!("{bucket:08}-0000-0000-0000-000000000000-0")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_equal_those_of_java() {
        for (key, of_4, of_256) in [
            ("1", 0, 80),
            ("id1", 1, 149),
            ("id:2,name:Bob", 0, 100),
            ("x:a,y:__null__", 0, 128),
            ("é😀", 3, 43),
            ("334e26e9-8355-45cc-97c6-c31daf0df330", 3, 227),
        ] {
            assert_eq!((bucket_of(key, 4), bucket_of(key, 256)), (of_4, of_256), "{key}");
        }
    }
}
