// Francis's QR algorithm with two shifts, as Golub and Van Loan's "Matrix Computations" has it in section 7.5.
//
// Each sweep chases a bulge down the last block of a Hessenberg matrix that has not split yet, touching three rows and
// three columns in each step. Blocks of two rows are left for the end, when all of them are rotated at once.
#include "graph/composites/linalg/schur.hpp"

#include <cmath>
#include <numbers>

#include "graph/composites/indexing.hpp"
#include "graph/composites/linalg/householder.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/selection.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::linalg {
namespace {

constexpr int kBulgeRows = 3;
// A block that has not split after so many sweeps gets unusual shifts, and after many more the matrix gives NaN.
constexpr int kSweepsPerUnusualShift = 10;
constexpr int kMaxSweepsPerSplit = 300;
constexpr int kMaxBalancingSteps = 100;

Value is_nonzero(const Matrix& a) { return largest_part(a) > 0; }

// For indices that broadcast together. One that is out of range reads the nearest row or column.
Matrix element_at(const Matrix& a, Value row, Value column) {
  const Value last = index_scalar(a.builder(), a.rows() - 1);
  return line_at(rows_in_order(a, clamp(row, 0, last)), kColumnAxis, clamp(column, 0, last));
}

// A column with the element to the left of each on the diagonal.
Matrix subdiagonal(const Matrix& a) { return sum(masked(equal(diagonal_offsets(a.real()), -1), a), kColumnAxis); }

// Row `i` of the result is row `i + distance` of the column, or zero.
Matrix shifted_up(const Matrix& column, int distance) {
  return column.map([&](Value part) { return pad_or_crop(part, kRowAxis, -distance, distance); });
}

Matrix deflated(const Matrix& h) {
  const Value sizes = largest_part(diagonal(h));
  const Value below = largest_part(subdiagonal(h));
  const Value beside = sizes + shifted_up(sizes, -1).real();
  const Value scale = select(beside > 0, beside, (shifted_up(below, -1) + shifted_up(below, 1)).real());
  const Value is_kept = below > maximum(scale * epsilon_of(scale), negligible_size(scale));
  return masked(is_kept | (diagonal_offsets(h.real()) >= 0), h);
}

// The first and last rows of the last block of three rows or more. If there is none, `last` is 0.
struct Block {
  Value first;
  Value last;
};

Block last_large_block(const Matrix& h) {
  const Matrix below = subdiagonal(h);
  const Value row = below.row_numbers();
  const auto last_where = [&](Value holds) { return reduce(ScalarOp::kMax, select(holds, row, 0), {kRowAxis}); };
  const Value last = last_where(is_nonzero(below) & is_nonzero(shifted_up(below, -1)));
  return {last_where(~is_nonzero(below) & (row <= last)), last};
}

// A multiple of the block's first column of (h - s)(h - t), as a row. The shifts are the eigenvalues of its last 2 x 2.
Matrix first_bulge(const Matrix& h, const Block& block, Value is_unusual) {
  const auto top = [&](int row, int column) { return element_at(h, block.first + row, block.first + column); };
  const auto bottom = [&](int row, int column) { return element_at(h, block.last + row, block.last + column); };
  const Value nudge = largest_part(bottom(0, -1)) + largest_part(bottom(-1, -2));
  const Matrix centre = bottom(0, 0) + nudge * 0.75;
  const Matrix upper_gap = top(0, 0) - select(is_unusual, centre, bottom(-1, -1));
  const Matrix lower = select(is_unusual, centre, bottom(0, 0));
  const Matrix b = select(is_unusual, nudge * -0.4375, bottom(-1, 0));
  const Matrix c = select(is_unusual, nudge, bottom(0, -1));

  const Value scale = scale_near(largest_part(upper_gap) + largest_part(c) + largest_part(top(1, 0)));
  const Matrix link = top(1, 0) / scale;
  return side_by_side({upper_gap / scale * (top(0, 0) - lower) - c / scale * b + link * top(0, 1),
                       link * (upper_gap + (top(1, 1) - lower)), link * top(2, 1)});
}

// Gives `h` and `z` after one sweep. Both are padded, so that three rows or columns always exist.
Matrices chase_bulge(const Matrix& h, const Matrix& z, const Block& block, const Matrix& bulge) {
  const auto step = [](const Matrices& now, const Matrices& fixed) -> Matrices {
    const Value first = fixed[0].real();
    const Value last = fixed[1].real();
    const Value k = now[1].real();
    const Value lines = k + unsqueeze(k.builder().iota(kBulgeRows), {1});
    const Value columns = transposed(lines).real();
    const Matrix rows = rows_in_order(now[2], lines);
    const Matrix x = select(equal(k, first), fixed[2], transposed(line_at(rows, kColumnAxis, maximum(k - 1, 0))));
    const Reflector reflector = annihilate(masked(k < last, x), scalar_like(k, 0)).reflector;

    const Value is_cleared = (k < last) & equal(rows.column_numbers(), k - 1) & (rows.row_numbers() > 0);
    const Matrix reflected = transposed(reflect_rows(transposed(rows), reflector.vector, conjugate(reflector.tau)));
    const auto from_the_right = [&](const Matrix& a) {
      const Matrix window = line_at(a, kColumnAxis, columns);
      return with_line(a, kColumnAxis, columns, reflect_rows(window, conjugate(reflector.vector), reflector.tau));
    };
    return {is_any(k + 1 < last), minimum(k + 1, last),
            from_the_right(with_line(now[2], kRowAxis, lines, masked(~is_cleared, reflected))), from_the_right(now[3])};
  };
  const Matrices last =
      iterate_while({is_any(block.last > 0), block.first, h, z}, {block.first, block.last, bulge}, step);
  return {last[2], last[3]};
}

struct Similarity {
  Matrix form;
  Matrix vectors;
};

// Sweeps until no block has over two rows, or one refuses to split.
Similarity split_into_blocks(const Matrix& a) {
  const Size order = a.rows();
  const auto [packed, taus] = hessenberg(a);
  // One column further right, and after a reflector that does nothing, the vectors are where QR has its own.
  const Matrix vectors = packed.map([](Value part) { return pad_or_crop(part, kColumnAxis, 1, -1); });
  const Matrix z =
      reflector_product({vectors, taus.map([](Value part) { return pad_or_crop(part, kRowAxis, 1, 0); })}, order);
  const auto padded = [](const Matrix& x) {
    return x.map([](Value part) {
      return pad_or_crop(pad_or_crop(part, kRowAxis, 0, kBulgeRows - 1), kColumnAxis, 0, kBulgeRows - 1);
    });
  };
  const Matrix h = masked(diagonal_offsets(a.real()) >= -1, packed);

  // Carries whether to go on, the sweeps since each block last changed, its last row, h and z.
  const auto sweep = [](const Matrices& now, const Matrices& /*fixed*/) -> Matrices {
    const Matrix h = deflated(now[3]);
    const Block block = last_large_block(h);
    const Value count = select(equal(block.last, now[2].real()), now[1].real() + 1, 1);
    const Matrices next =
        chase_bulge(h, now[4], block, first_bulge(h, block, equal(count % kSweepsPerUnusualShift, 0)));
    return {is_any((block.last > 0) & (count < kMaxSweepsPerSplit)), count, block.last, next[0], next[1]};
  };
  const Value zero = broadcast_to(index_scalar(a.builder(), 0), a.batch_of(1, 1));
  const Matrices last =
      iterate_while({a.builder().scalar(DType::kBool, 1), zero, zero, padded(h), padded(z)}, {}, sweep);
  return {corner(last[3], order, order), corner(last[4], order, order)};
}

// For each row, the block [a b; c d] that it is in. Elements are scaled so that their products do not vanish.
struct PairBlocks {
  explicit PairBlocks(const Matrix& form)
      : is_second(is_nonzero(subdiagonal(form))),
        is_first(is_nonzero(shifted_up(subdiagonal(form), 1))),
        top(form.row_numbers() - cast(is_second, DType::kI32)),
        half_gap((element_at(form, top, top) - element_at(form, top + 1, top + 1)) * scalar_like(form.real(), 0.5)),
        b(element_at(form, top, top + 1)),
        c(element_at(form, top + 1, top)),
        scale(scale_near(largest_part(half_gap) + sqrt(largest_part(b)) * sqrt(largest_part(c)))),
        discriminant(half_gap / scale * (half_gap / scale) + b / scale * (c / scale)) {}

  Value partners() const { return top + cast(is_first, DType::kI32); }

  Value is_second;
  Value is_first;
  Value top;
  Matrix half_gap;  ///< (a - d) / 2
  Matrix b;
  Matrix c;
  Value scale;
  Matrix discriminant;  ///< Over the square of the scale.
};

// Where `is_turned`, takes the unit vector (cosine, sine) as the first basis vector of the block.
Similarity turned(const Similarity& given, const PairBlocks& blocks, Value is_turned, const Matrix& cosine,
                  const Matrix& sine) {
  is_turned = is_turned & (blocks.is_first | blocks.is_second);
  const Matrix own =
      select(is_turned, select(blocks.is_first, conjugate(cosine), cosine), scalar_like(blocks.scale, 1));
  const Matrix other = masked(is_turned, select(blocks.is_first, conjugate(sine), sine.map(std::negate())));
  const auto from_the_left = [&](const Matrix& a) { return own * a + other * rows_in_order(a, blocks.partners()); };
  const auto from_the_right = [&](const Matrix& a) { return adjoint(from_the_left(adjoint(a))); };
  return {from_the_right(from_the_left(given.form)), from_the_right(given.vectors)};
}

// Makes each block triangular whose eigenvalues are of the matrix's own type, real or complex.
Similarity triangularized(const Similarity& given) {
  const PairBlocks blocks(given.form);
  const Matrix& square = blocks.discriminant;
  const Matrix root = (square.is_complex() ? Matrix(sqrt(square.complex())) : sqrt(square.real())) * blocks.scale;
  // The root's sign avoids cancellation, or else puts the eigenvalue above the real axis first.
  const Value agreement = (conjugate(blocks.half_gap / blocks.scale) * (root / blocks.scale)).real();
  const Value is_opposed = (agreement < 0) | (equal(agreement, 0) & (root.imaginary() < 0));
  const Matrix first = select(is_opposed, blocks.half_gap - root, blocks.half_gap + root);
  const Value length = row_lengths(side_by_side({first, blocks.c}));
  const Value splits = ~is_nan(root.real());
  const auto [form, vectors] = turned(given, blocks, splits, first / length, blocks.c / length);
  return {masked(~splits | (diagonal_offsets(form.real()) >= 0), form), vectors};
}

// Gives each real block with complex eigenvalues equal diagonal elements.
Similarity equalized(const Similarity& given) {
  const PairBlocks blocks(given.form);
  const Value gap = blocks.half_gap.real();
  const Value mean = (blocks.b + blocks.c).real() * 0.5;
  const Value length = abs(Complex{mean, gap});
  const Value cosine = sqrt((1 + abs(mean) / length) * 0.5);
  const Value sine = select(mean < 0, gap, -gap) / length / (2 * cosine);
  const Value is_turned = (blocks.discriminant.real() < 0) & ~equal(gap, 0);
  const auto [form, vectors] = turned(given, blocks, is_turned, cosine, sine);
  const Value centres = (diagonal(form) + rows_in_order(diagonal(form), blocks.partners())).real() * 0.5;
  return {select(is_turned & equal(diagonal_offsets(form.real()), 0), centres, form), vectors};
}

Matrix eigenvalues_of(const Matrix& form) {
  if (form.is_complex()) return diagonal(form);
  const PairBlocks blocks(form);
  const Value height = sqrt(abs(blocks.b.real())) * sqrt(abs(blocks.c.real()));
  return Complex{diagonal(form).real(), select(blocks.is_first, height, select(blocks.is_second, -height, 0))};
}

// Powers of two, as a column d, for which the rows and the columns of d^-1 a d have similar lengths. The errors of the
// eigenvalues go by the norm, which that lowers. All rows move at once, so each goes only half of the way.
Value balancing_scales(const Matrix& a) {
  const auto step = [](const Matrices& now, const Matrices& fixed) -> Matrices {
    const Value scales = now[2].real();
    const Matrix balanced = fixed[0] / scales * transposed(scales);
    const Value ratio = sqrt(sqrt(row_lengths(balanced)) / sqrt(row_lengths(transposed(balanced))));
    const Value factor = select((ratio > 0) & (ratio < INFINITY), scale_near(ratio * std::numbers::sqrt2), 1);
    const double limit = scales.dtype() == DType::kF64 ? 0x1p400 : 0x1p50;
    const Value next = clamp(scales * factor, 1 / limit, limit);
    const Value count = now[1].real() + 1;
    return {is_any(~equal(next, scales)) & (count < kMaxBalancingSteps), count, next};
  };
  const Value ones = broadcast_to(scalar_like(a.real(), 1), a.batch_of(a.rows(), 1));
  return iterate_while({a.builder().scalar(DType::kBool, 1), index_scalar(a.builder(), 0), ones}, {a}, step)[2].real();
}

// The right eigenvectors of basis triangle basis^-1, as rows, by back substitution for all of them at once.
Matrix eigenvectors_of(const Matrix& triangle, const Matrix& values, const Matrix& basis) {
  const Size order = triangle.rows();
  const auto substitute = [&](Value turn, const Matrices& now, const Matrices& fixed) -> Matrices {
    const Matrix& x = now[0];
    const Value k = index_scalar(turn.builder(), order - 1) - turn;
    // Equal values are moved apart by a rounding error. The vectors then grow, so they are scaled back in each step.
    const Value least = maximum(largest_part(fixed[1]) * epsilon_of(x.real()), negligible_size(x.real()));
    const Matrix gaps = fixed[1] - line_at(fixed[1], kRowAxis, k);
    const Matrix known = sum(x * line_at(fixed[0], kRowAxis, k), kColumnAxis);
    const Matrix element = known / select(largest_part(gaps) < least, least, gaps);
    const Value is_found = x.row_numbers() > k;
    const Value scale = scale_near(select(is_found, maximum(largest_part(element), 1), 1));
    return {select(is_found & equal(x.column_numbers(), k), element, x) / scale};
  };
  const auto accumulate = [](Value k, const Matrices& now, const Matrices& fixed) -> Matrices {
    return {now[0] + line_at(fixed[0], kColumnAxis, k) * line_at(fixed[1], kRowAxis, k)};
  };
  const Matrix x = iterate(order, {triangle.identity(order, order)}, {triangle, values}, substitute)[0];
  return iterate(order, {triangle.zeros(order, order)}, {x, transposed(basis)}, accumulate)[0];
}

// Takes the vectors as rows, and gives them as columns in the form that the header promises.
Matrix standard_vectors(const Matrix& rows, const Matrix& values, bool is_of_real_matrix) {
  const Matrix unit = rows / row_lengths(rows);
  const Value largest = position_of_extreme(ScalarOp::kMax, squared_magnitude(unit), kColumnAxis, false);
  const Matrix turned = unit * conjugate(sign(line_at(unit, kColumnAxis, largest).complex()));
  const Matrix vectors = select(equal(unit.column_numbers(), largest), turned.real(), turned);
  if (!is_of_real_matrix) return transposed(vectors);
  const Matrix real = vectors.real() / row_lengths(vectors.real());
  const Value height = values.imaginary();
  return transposed(select(height > 0, vectors, select(height < 0, conjugate(shifted_up(vectors, -1)), real)));
}

}  // namespace

SchurForm schur(const Matrix& a) {
  const Matrix square = as_square(a);
  if (element_count(square.real().shape()) == 0) return {square, square, square.zeros(square.rows(), 1).complex()};
  const auto [matrix, scale, is_finite] = normalized(square);
  const Similarity blocks = split_into_blocks(matrix);
  const auto [form, vectors] = triangularized(a.is_complex() ? blocks : equalized(blocks));
  const Value has_failed = ~is_finite | (last_large_block(blocks.form).last > 0);
  return {nan_where(has_failed, form * scale), nan_where(has_failed, vectors),
          nan_where(has_failed, eigenvalues_of(form) * scale)};
}

GeneralEigensystem eigensystem(const Matrix& a) {
  const Matrix square = as_square(a);
  if (element_count(square.real().shape()) == 0)
    return {square.zeros(square.rows(), 1).complex(), square.complex(), square.complex()};
  const Value scales = balancing_scales(square);
  const auto [matrix, scale, is_finite] = normalized(square * (transposed(scales) / scales));
  const auto [form, vectors, values] = schur(nan_where(~is_finite, matrix));
  const Similarity complex{form.complex(), vectors.complex()};
  const auto [triangle, basis] = a.is_complex() ? complex : triangularized(complex);

  // The left vectors are the right ones of the adjoint, whose triangle is an upper one again when it is rotated.
  const Matrix reversed_basis = (basis / scales).map([](Value part) { return reverse(part, kColumnAxis); });
  const Matrix left = eigenvectors_of(rotated(adjoint(triangle)), rotated(conjugate(values)), reversed_basis);
  return {values * scale,
          standard_vectors(left.map([](Value part) { return reverse(part, kRowAxis); }), values, !a.is_complex()),
          standard_vectors(eigenvectors_of(triangle, values, basis * scales), values, !a.is_complex())};
}

}  // namespace pumice::linalg
