#pragma once

constexpr int TILE = 256;
