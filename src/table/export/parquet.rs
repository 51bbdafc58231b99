//! Writes a table as Parquet. Lists and maps keep their nesting, and values of mixed types become text.
//!
//! Parquet stores nested values as flat leaf columns, and records the nesting in definition and
//! repetition levels, as in the Dremel paper. Arrow would do this, but its crates add minutes
//! to a first build.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Arc;

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use parquet::basic::{Compression, ConvertedType, Repetition, Type as PhysicalType};
use parquet::column::writer::ColumnWriter;
use parquet::data_type::ByteArray;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::{Type, TypePtr};
use serde_json::Value;

use crate::table::{Table, cell};
use crate::text::quoted;

const ROWS_PER_GROUP: usize = 16_384;

/// The narrowest type that holds every value seen so far in a column, or in a part of one.
#[derive(PartialEq)]
enum ValueType {
    /// Only nulls and empty maps have been seen.
    Unknown,
    Boolean,
    Integer,
    Float,
    Text,
    List(Box<ValueType>),
    Map(IndexMap<String, ValueType>),
}

/// One leaf column of a row group. A null or an empty list has levels, but no value.
#[derive(Clone, Default)]
struct LeafColumn<'a> {
    values: Vec<&'a Value>,
    definition_levels: Vec<i16>,
    repetition_levels: Vec<i16>,
}

/// A value's place in the nesting of its row.
#[derive(Clone, Copy, Default)]
struct ParquetLevels {
    /// How many of the optional or repeated fields around the value are present.
    definition: i16,
    /// The depth of the list in which the value starts a further item, or 0 if it starts a row.
    repetition: i16,
    /// How many lists are around the value.
    list_depth: i16,
}

/// Reads the table twice: once to infer its schema, and once to write it. Returns a note for the user
/// if some values had to change their type.
pub fn write_parquet(table: &Table, out: impl Write + Send) -> Result<Option<String>> {
    let mut row_type = ValueType::Unknown;
    for row in table.rows()? {
        row_type.widen(&Value::Object(row?));
    }
    ensure!(row_type != ValueType::Unknown, "Parquet cannot hold a table with no columns");
    let schema = Type::group_type_builder("rows")
        .with_fields(row_type.to_schema("rows")?.get_fields().to_vec())
        .build()?;
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let mut file = SerializedFileWriter::new(out, Arc::new(schema), Arc::new(properties))?;

    let mut changed_columns = BTreeSet::new();
    let mut rows = table.rows()?.peekable();
    while rows.peek().is_some() {
        let group = rows
            .by_ref()
            .take(ROWS_PER_GROUP)
            .map(|row| row.map(Value::Object))
            .collect::<Result<Vec<_>>>()?;
        let mut leaves = vec![LeafColumn::default(); row_type.num_leaves()];
        // A row itself cannot be null, so it must add no definition level.
        let row_levels = ParquetLevels { definition: -1, ..ParquetLevels::default() };
        for row in &group {
            row_type.shred(row, row_levels, &mut leaves);
            if let (ValueType::Map(types), Value::Object(row)) = (&row_type, row) {
                let changed = row.iter().filter(|(name, value)| types[*name].changes(value));
                changed_columns.extend(changed.map(|(name, _)| name.clone()));
            }
        }
        let mut writer = file.next_row_group()?;
        for leaf in &leaves {
            let Some(mut column) = writer.next_column()? else { break };
            leaf.write(column.untyped())?;
            column.close()?;
        }
        writer.close()?;
    }
    file.close()?;
    Ok((!changed_columns.is_empty()).then(|| {
        let columns = quoted(changed_columns);
        format!("a Parquet column has one type, so values in {columns} became text, were rounded or gained null keys; JSON Lines keeps them exactly")
    }))
}

impl ValueType {
    /// Changes this type, if need be, so that it also holds `value`.
    fn widen(&mut self, value: &Value) {
        if *self == Self::Unknown {
            *self = match value {
                Value::Null => return,
                Value::Bool(_) => Self::Boolean,
                Value::Number(_) => Self::Integer,
                Value::String(_) => Self::Text,
                Value::Array(_) => Self::List(Box::new(Self::Unknown)),
                Value::Object(map) if map.is_empty() => return,
                Value::Object(_) => Self::Map(IndexMap::new()),
            };
        }
        match (&mut *self, value) {
            (_, Value::Null)
            | (Self::Boolean, Value::Bool(_))
            | (Self::Float, Value::Number(_)) => {}
            (Self::Integer, Value::Number(number)) if number.is_i64() => {}
            (Self::Integer, Value::Number(number)) if number.is_f64() => *self = Self::Float,
            (Self::List(item), Value::Array(items)) => {
                items.iter().for_each(|value| item.widen(value))
            }
            (Self::Map(fields), Value::Object(map)) => {
                for (name, value) in map {
                    fields.entry(name.clone()).or_insert(Self::Unknown).widen(value);
                }
            }
            _ => *self = Self::Text,
        }
    }

    /// Returns whether `value` is read back as another value from a column of this type.
    fn changes(&self, value: &Value) -> bool {
        match (self, value) {
            (_, Value::Null) => false,
            (Self::Text, _) => !value.is_string(),
            (Self::Float, _) => value.as_i64().is_some_and(|whole| whole as f64 as i64 != whole),
            (Self::List(item), Value::Array(items)) => {
                items.iter().any(|value| item.changes(value))
            }
            (Self::Map(fields), Value::Object(map)) => fields
                .iter()
                .any(|(name, field)| map.get(name).is_none_or(|value| field.changes(value))),
            _ => false,
        }
    }

    /// Returns the Parquet schema of an optional field that has this type.
    fn to_schema(&self, name: &str) -> Result<TypePtr> {
        let leaf = |physical| Type::primitive_type_builder(name, physical);
        let group = |name, repetition, fields| {
            Type::group_type_builder(name).with_repetition(repetition).with_fields(fields)
        };
        Ok(Arc::new(match self {
            Self::Boolean => leaf(PhysicalType::BOOLEAN).build()?,
            Self::Integer => leaf(PhysicalType::INT64).build()?,
            Self::Float => leaf(PhysicalType::DOUBLE).build()?,
            Self::Text | Self::Unknown => {
                leaf(PhysicalType::BYTE_ARRAY).with_converted_type(ConvertedType::UTF8).build()?
            }
            Self::List(item) => {
                let list = group("list", Repetition::REPEATED, vec![item.to_schema("element")?])
                    .build()?;
                group(name, Repetition::OPTIONAL, vec![Arc::new(list)])
                    .with_converted_type(ConvertedType::LIST)
                    .build()?
            }
            Self::Map(fields) => {
                let fields = fields
                    .iter()
                    .map(|(name, field)| field.to_schema(name))
                    .collect::<Result<_>>()?;
                group(name, Repetition::OPTIONAL, fields).build()?
            }
        }))
    }

    fn num_leaves(&self) -> usize {
        match self {
            Self::List(item) => item.num_leaves(),
            Self::Map(fields) => fields.values().map(Self::num_leaves).sum(),
            _ => 1,
        }
    }

    /// Appends `value` to `leaves`, which are the leaf columns of this type.
    fn shred<'a>(
        &self,
        value: &'a Value,
        levels: ParquetLevels,
        mut leaves: &mut [LeafColumn<'a>],
    ) {
        let present = ParquetLevels { definition: levels.definition + 1, ..levels };
        match (self, value) {
            (_, Value::Null) => leaves.iter_mut().for_each(|leaf| leaf.push_levels(levels)),
            (Self::List(_), Value::Array(items)) if items.is_empty() => {
                leaves.iter_mut().for_each(|leaf| leaf.push_levels(present))
            }
            (Self::List(item_type), Value::Array(items)) => {
                let definition = present.definition + 1;
                let list_depth = levels.list_depth + 1;
                for (index, item) in items.iter().enumerate() {
                    let repetition = if index == 0 { levels.repetition } else { list_depth };
                    item_type.shred(
                        item,
                        ParquetLevels { definition, repetition, list_depth },
                        leaves,
                    );
                }
            }
            (Self::Map(fields), _) => {
                for (name, field_type) in fields {
                    let (field_leaves, rest) = leaves.split_at_mut(field_type.num_leaves());
                    field_type.shred(&value[name], present, field_leaves);
                    leaves = rest;
                }
            }
            // This is an empty map that `widen` skipped while the type was still unknown.
            (Self::Boolean | Self::Integer | Self::Float | Self::List(_), Value::Object(_)) => {
                self.shred(&Value::Null, levels, leaves)
            }
            _ => {
                leaves[0].values.push(value);
                leaves[0].push_levels(present);
            }
        }
    }
}

impl LeafColumn<'_> {
    fn push_levels(&mut self, levels: ParquetLevels) {
        self.definition_levels.push(levels.definition);
        self.repetition_levels.push(levels.repetition);
    }

    fn convert_values<T>(&self, convert: impl Fn(&Value) -> Option<T>) -> Vec<T> {
        self.values.iter().filter_map(|value| convert(value)).collect()
    }

    fn write(&self, column: &mut ColumnWriter) -> Result<usize> {
        let def_levels = Some(self.definition_levels.as_slice());
        let rep_levels = Some(self.repetition_levels.as_slice());
        let text = |value: &Value| Some(ByteArray::from(cell::display(value).as_ref()));
        Ok(match column {
            ColumnWriter::BoolColumnWriter(column) => {
                column.write_batch(&self.convert_values(Value::as_bool), def_levels, rep_levels)?
            }
            ColumnWriter::Int64ColumnWriter(column) => {
                column.write_batch(&self.convert_values(Value::as_i64), def_levels, rep_levels)?
            }
            ColumnWriter::DoubleColumnWriter(column) => {
                column.write_batch(&self.convert_values(Value::as_f64), def_levels, rep_levels)?
            }
            ColumnWriter::ByteArrayColumnWriter(column) => {
                column.write_batch(&self.convert_values(text), def_levels, rep_levels)?
            }
            _ => anyhow::bail!("the schema has a column of an unexpected type"),
        })
    }
}
