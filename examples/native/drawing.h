// A handwritten 7 for the examples to read: 8 x 8 pixels, from 0 for paper to 16 for ink.
#pragma once

// clang-format off
static const float kDrawing[8 * 8] = {
    0, 0, 10, 16, 16, 16, 12, 0,
    0, 0,  6,  8,  8, 15,  8, 0,
    0, 0,  0,  0,  4, 15,  1, 0,
    0, 0,  4,  8, 14, 14,  8, 0,
    0, 0,  8, 15, 15,  8,  3, 0,
    0, 0,  0, 12,  8,  0,  0, 0,
    0, 0,  4, 15,  1,  0,  0, 0,
    0, 0, 10, 10,  0,  0,  0, 0,
};
// clang-format on
